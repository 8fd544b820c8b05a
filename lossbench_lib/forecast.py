"""How long a run will take and how much memory it needs, before it starts."""

import functools
import time
from dataclasses import replace

import loky
import numpy as np
import psutil
import torch

from lossbench_lib.corpus import Corpus
from lossbench_lib.corpus.batches import Schedule
from lossbench_lib.errors import LossbenchError
from lossbench_lib.models.backend import choose_dtype, would_tune
from lossbench_lib.spec import Run

RUNS_PER_GPU = 4  # one run's small products leave most of a GPU idle
_PROCESS_BYTES = 0.5e9
_SECONDS_A_TIME_STEP = 60e-6  # Python's own, however few the rows


@functools.cache
def product_rate(device: str, dtype: torch.dtype, size: int = 512, repeats: int = 5) -> float:
    """Operations a second in square matrix products, at best, on one core or one GPU."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    size *= 1 if device == "cpu" else 8
    # A GPU multiplies a constant matrix faster than a real one.
    matrix = torch.arange(size * size, device=device).sin().to(dtype).view(size, size)
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        float((matrix @ matrix)[0, 0])
        times.append(time.perf_counter() - started)
    torch.set_num_threads(threads)
    return 2 * size**3 / min(times)


class Forecast:
    """A guess from the machine's product rate, put right by each slice that comes back."""

    def __init__(self, device: str) -> None:
        self.device = device
        self._measured: dict[Run, float] = {}  # seconds a step, for each shape of run
        self._correction = 1.0

    def step_seconds(self, run: Run, corpus: Corpus) -> float:
        return self._measured.get(_shape(run)) or self._correction * self._guess(run, corpus)

    def run_seconds(self, run: Run, corpus: Corpus) -> float:
        return Schedule.of(run, corpus).steps * self.step_seconds(run, corpus)

    def learn(self, run: Run, corpus: Corpus, steps: int, seconds: float) -> None:
        if steps:
            self._measured[_shape(run)] = seconds / steps
            self._correction = seconds / steps / self._guess(run, corpus)

    def _guess(self, run: Run, corpus: Corpus) -> float:
        mean, longest = _typical_lengths(corpus, run.batch_size)
        if run.protocol.padding:
            mean = longest = corpus.longest
        # The second term stands for the elementwise work, which rules at small widths.
        operations = run.layers * (24 * run.width**2 + 3000 * run.width)
        operations += corpus.vocabulary.classes * (6 * run.width + 4000)
        rate = product_rate(self.device, choose_dtype(run, self.device))
        return run.batch_size * mean * operations / rate + longest * _SECONDS_A_TIME_STEP


@functools.lru_cache(maxsize=4)
def _typical_lengths(corpus: Corpus, batch_size: int) -> tuple[float, float]:
    """A sentence's, and that of the longest in a batch."""
    lengths = corpus.lengths
    return float(lengths.mean()), float(np.quantile(lengths, batch_size / (batch_size + 1)))


def _shape(run: Run) -> Run:
    return replace(run, loss="cel", seed=0, rate=1.0, epochs=1, steps=None, sentences=None)


def memory_bytes(run: Run, corpus: Corpus, device: str) -> float:
    """The peak of one worker, erring high: a batch of the longest sentences."""
    classes, size = corpus.vocabulary.classes, choose_dtype(run, device).itemsize
    tuned = would_tune(run, device, Schedule.of(run, corpus).steps)
    per_position = run.layers * run.width * size * (10 if tuned else 22) + classes * 40
    weights = 4 * run.width * (run.layers * 2 * run.width + classes)
    positions = run.batch_size * (corpus.longest + 1)
    return _PROCESS_BYTES + positions * per_position + weights * 30 + corpus.tokens.nbytes


def worker_slots(
    runs: list[tuple[Run, Corpus]], devices: list[str], workers: int | None
) -> list[str]:
    """A device for each worker: one a core or several a GPU, and no more than memory holds."""
    device = devices[0]
    on_gpu = device.startswith("cuda")
    shapes = {_shape(run): (run, corpus) for run, corpus in runs}
    needs = {run: memory_bytes(run, corpus, device) for run, corpus in shapes.values()}
    largest = max(needs, key=needs.__getitem__)
    free = psutil.virtual_memory().available
    if on_gpu:
        free = min(torch.cuda.mem_get_info(each)[0] for each in devices)
    if needs[largest] > free:
        raise LossbenchError(
            f"A run of width {largest.width} needs about {needs[largest] / 1e9:.1f} GB, and "
            f"{device} has {free / 1e9:.1f} GB free. Use a smaller width or batch."
        )
    usual = loky.cpu_count(only_physical_cores=True) if device == "cpu" else 1
    if on_gpu:
        usual = min(RUNS_PER_GPU * len(devices), loky.cpu_count())
    count = min(workers or usual, int(free // needs[largest]) * len(devices), len(runs))
    return [devices[slot % len(devices)] for slot in range(count)]
