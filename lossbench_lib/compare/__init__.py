"""Does a loss beat the baseline on a text? A check, an equal search, paired seeds and a verdict."""

import math
import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from lossbench_lib import corpus as corpora
from lossbench_lib import output, runner
from lossbench_lib.compare import report
from lossbench_lib.compare.outcome import Comparison, Entry
from lossbench_lib.errors import LossbenchError
from lossbench_lib.forecast import Forecast, worker_slots
from lossbench_lib.losses.identity import Loss, Variant, identify, name_of
from lossbench_lib.metrics import Metric
from lossbench_lib.progress import duration, say
from lossbench_lib.records import Record
from lossbench_lib.search import first_rates, search
from lossbench_lib.spec import Run
from lossbench_lib.workers import keeping_workers

__all__ = ["Comparison", "compare"]


def compare(
    losses: Sequence[Loss],
    text: str | Path = "builtin",
    *,
    out: str | Path | None = None,
    unit: str | None = None,
    metric: str = "tempered_bits",
    margin: float | None = None,
    seeds: int = 5,
    width: int = 128,
    steps: int = 1000,
    batch_size: int = 32,
    device: str = "auto",
    workers: int | None = None,
    scheduler: str | None = None,
) -> Comparison:
    """Compare each loss with the first, and write a report if `out` is given.

    A loss is a name as the command line takes it, a function, or a `functools.partial` of one.
    An argument that is a list joins the search.
    """
    deciding = Metric.named(metric)
    margin = deciding.margin if margin is None else margin
    if isinstance(losses, str) or len(losses) < 2:
        raise LossbenchError("A comparison needs two losses or more. The first is the baseline.")
    if seeds < 1 or not 0 < margin < math.inf:
        raise LossbenchError("seeds must be at least 1, and margin a positive number.")
    # A challenger given twice would take two shares of the error rate.
    losses = [each for at, each in enumerate(losses) if each not in losses[1:at]]
    devices = runner.local_devices(device, scheduler)
    base = Run(text=str(text), width=width, steps=steps, batch_size=batch_size, validations=1)
    base = runner.identify_run(base, unit)
    corpus = corpora.load(base.text)
    variants = [identify(loss, lambda: corpus.vocabulary.classes) for loss in losses]
    if out is not None:
        output.check_folder(Path(out).expanduser(), report.FILES)
    _announce(variants, base, seeds, devices, workers, is_local=not scheduler)

    def train(runs: list[Run]) -> list[Record]:
        return runner.obtain(runs, device, True, workers, scheduler)

    with keeping_workers():
        searches = search(variants, base, deciding, train)
        chosen = [
            best.variant.put_in(replace(base, rate=best.rate, steps=best.step, score_test=True))
            for best in (each.best for each in searches)
        ]
        results = train([replace(run, seed=seed) for seed in range(seeds) for run in chosen])
    entries = [
        Entry(name, searches[at], results[at :: len(losses)])
        for at, name in enumerate(_names(losses))
    ]
    options: dict[str, Any] = {
        "text": str(text),
        "unit": unit,
        "metric": metric,
        "margin": margin,
        "seeds": seeds,
    }
    options |= {"width": width, "steps": steps, "batch_size": batch_size, "out": out and str(out)}
    comparison = Comparison(entries, base, deciding, margin, _command(losses, options))
    if out is not None:
        output.write_folder(Path(out).expanduser(), report.files(comparison))
    return comparison


def _announce(
    variants: list[list[Variant]],
    base: Run,
    seeds: int,
    devices: list[str],
    workers: int | None,
    is_local: bool,
) -> None:
    for variant in (each for choices in variants for each in choices):
        properness = "proper where tested" if variant.check.is_proper else "not proper"
        scale = f"{variant.check.gradient_scale:.3g}"
        say(f"{variant.label}: finite, {properness}, gradient {scale} times cross entropy's.")
        if not variant.check.rewards_target:
            say(f"{variant.label} makes the target less likely. Is its sign right?")
    corpus = corpora.load(base.text)
    runs = len(variants) * (len(first_rates(base.width)) * max(map(len, variants)) + seeds)
    slots = len(worker_slots([(base, corpus)] * runs, devices, workers)) if is_local else 1
    seconds = runs * Forecast(devices[0]).run_seconds(base, corpus) / slots
    where = "" if is_local else " of one core"
    say(
        f"The comparison takes {runs} runs, about {duration(seconds)}{where}, less any it has done."
    )


def _names(losses: Sequence[Loss]) -> list[str]:
    """Two functions can share a name, and each needs its own verdict."""
    names = [name_of(loss) for loss in losses]
    return [
        f"{name} #{at + 1}" if name in names[:at] and not isinstance(loss, str) else name
        for at, (name, loss) in enumerate(zip(names, losses, strict=True))
    ]


def _command(losses: Sequence[Loss], options: dict[str, Any]) -> str:
    given = {name: value for name, value in options.items() if value is not None}
    if all(isinstance(loss, str) for loss in losses):
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in given.items()]
        return shlex.join(["lossbench", "compare", *(f"--loss={each}" for each in losses), *flags])
    listed = ", ".join(map(_as_python, losses))
    return f"compare([{listed}], {', '.join(f'{name}={value!r}' for name, value in given.items())})"


def _as_python(loss: Loss) -> str:
    if isinstance(loss, str):
        return repr(loss)
    name, bracket, arguments = name_of(loss).partition("(")
    return f"functools.partial({name}, {arguments}" if bracket else name
