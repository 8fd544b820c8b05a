"""An experiment is a notebook with a cell tagged `grid`. Run that cell alone, without Jupyter."""

import contextlib
import json
import re
import time
from pathlib import Path
from typing import Any

from lossbench_lib import corpus, records, runner, saved
from lossbench_lib.errors import LossbenchError, unknown
from lossbench_lib.progress import say
from lossbench_lib.records import Record
from lossbench_lib.spec import THESIS, Run, Scale
from lossbench_lib.storage import PROJECT
from lossbench_lib.verify import check_device
from lossbench_lib.workers import keeping_workers

NOTEBOOKS = PROJECT / "notebooks"


def tagged_source(notebook: Path, tag: str) -> str | None:
    cells = json.loads(notebook.read_bytes())["cells"]
    tagged = (cell for cell in cells if tag in cell["metadata"].get("tags", ()))
    return next(("".join(cell["source"]) for cell in tagged), None)


def chapters() -> list[Path]:
    """The book's notebooks. An experiment joins them once its runs are published."""
    listed = re.findall(r"file: notebooks/(\w+)", (PROJECT / "_toc.yml").read_text())
    return [NOTEBOOKS / f"{name}.ipynb" for name in listed]


def names(in_book: bool = False) -> list[str]:
    notebooks = chapters() if in_book else sorted(NOTEBOOKS.glob("*.ipynb"))
    return [path.stem for path in notebooks if tagged_source(path, "grid")]


class _Untrained(Exception):
    """A grid has asked for a record that does not exist yet."""


def grid(name: str, scale: str | None = None, retrain: bool = False) -> list[Run]:
    """The cell's `runs`, at the notebook's own scale unless another is given.

    A cell that searches calls `train(runs)` for records. Its grid is what it has asked for so far.
    """
    if (stem := name.replace("-", "_")) not in names():
        raise unknown("experiment", name, names())
    asked: list[Run] = []

    def train(runs: list[Run]) -> list[Record]:
        asked.extend(runs := [*map(runner.identify_run, runs)])
        found = [record for run in runs if (record := runner.find(run, retrain))]
        if len(found) < len(runs):
            raise _Untrained
        return found

    notebook = NOTEBOOKS / f"{stem}.ipynb"
    variables: dict[str, Any] = {"train": train, "runs": []}
    exec(tagged_source(notebook, "parameters") or "", variables)
    if scale is not None:
        variables["scale"] = Scale.named(scale).name
    with contextlib.suppress(_Untrained):
        exec(tagged_source(notebook, "grid") or "", variables)
    return runner.distinct([*asked, *map(runner.identify_run, variables["runs"])])


def most_useful_first(runs: list[Run]) -> list[Run]:
    """The replication first, seed by seed, so that any part of a grid is a paired comparison."""
    return sorted(runs, key=lambda run: (run.protocol != THESIS, run.seed))


def run(
    chosen: list[str],
    scale: str,
    device: str = "auto",
    workers: int | None = None,
    scheduler: str | None = None,
    minutes: float | None = None,
    retrain: bool = False,
    publish: bool = False,
) -> dict[str, int]:
    """Train what the experiments lack. Return how many runs they have, and how many are missing."""
    started, first_device = time.monotonic(), runner.local_devices(device, scheduler)[0]
    falls_back = (device, first_device, scheduler) == ("auto", "cpu", None)
    if Scale.named(scale).name == "paper" and falls_back:
        raise LossbenchError(
            "The paper scale needs a GPU. Use --scale cpu, or insist with --device cpu."
        )

    def plan() -> tuple[list[Run], list[Run]]:
        grids = (grid(name, scale, retrain) for name in chosen or names(in_book=True))
        runs = most_useful_first(runner.distinct(run for each in grids for run in each))
        return runs, [each for each in runs if not runner.find(each, retrain)]

    runs, missing = plan()
    if missing and first_device != "cpu":
        error = check_device(missing[0], corpus.load(missing[0].text), first_device)
        say(f"{first_device} agrees with the CPU on all four losses, to {error:.1e}.")
    known: list[Run] = []
    with keeping_workers():
        while missing and runs != known:  # a search asks for more as its records come in
            left = None if minutes is None else minutes - (time.monotonic() - started) / 60
            runner.train_missing(missing, device, retrain, workers, scheduler, left)
            known, (runs, missing) = runs, plan()
    if publish:
        publish_finished(runs, with_weights=grid("whole_dataset", "cpu"))
    return {"runs": len(runs), "missing": len(missing)}


def publish_finished(runs: list[Run], with_weights: list[Run]) -> None:
    """Copy records from the cache to `results/`. A published one is never replaced."""
    for each in runs:
        if not records.find_published(each) and (record := records.find_own(each)):
            if each in with_weights:
                saved.publish(each)
            record.write(records.PUBLISHED / f"{each.key}.json")
