"""The fair contest that the book's later chapters share: the same search, then paired seeds."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from lossbench_lib.losses.identity import identify
from lossbench_lib.metrics import Metric
from lossbench_lib.search import Search, Train, search
from lossbench_lib.spec import Run, Scale
from lossbench_lib.workers import keeping_workers

METRIC = Metric.named("tempered_bits")
TRIALS = 5
STEPS = 939  # the consistency experiment's three epochs


@dataclass(frozen=True)
class Contest:
    searches: dict[str, Search]
    best: dict[str, Run]  # each loss at its chosen rate. Only these runs score the test set

    def runs(self, seeds: Iterable[int]) -> list[Run]:
        return [replace(run, seed=seed) for seed in seeds for run in self.best.values()]


def arena(scale: Scale) -> Run:
    """The consistency experiment's data and length of training, under `fair`."""
    run = Run(width=1500, sentences=50_000, steps=STEPS, validations=1)
    return scale.resize(run, quick={"sentences": 1000, "steps": 60})


def hold(base: Run, losses: Sequence[str], train: Train) -> Contest:
    """Choose each built-in loss's rate by its validation bits, after a fitted temperature."""
    variants = [identify(loss, classes=lambda: 0) for loss in losses]
    with keeping_workers():
        found = search(variants, base, METRIC, train, TRIALS, checkpoints=1)
    searches = dict(zip(losses, found, strict=True))
    best = {
        loss: each.best.variant.put_in(replace(base, rate=each.best.rate, score_test=True))
        for loss, each in searches.items()
    }
    return Contest(searches, best)
