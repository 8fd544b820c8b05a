"""Find the records that exist and train the rest, in slices. Only this process writes."""

import contextlib
import math
import os
import time
from collections.abc import Iterable
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, wait
from dataclasses import dataclass, field, replace

from filelock import FileLock, Timeout

from lossbench_lib import corpus as corpora
from lossbench_lib import records
from lossbench_lib.cluster import ClusterWorkers
from lossbench_lib.corpus import Corpus
from lossbench_lib.corpus.batches import Schedule
from lossbench_lib.errors import LossbenchError, unknown
from lossbench_lib.forecast import Forecast, worker_slots
from lossbench_lib.losses import BUILTIN
from lossbench_lib.losses.identity import identify
from lossbench_lib.losses.naming import parse
from lossbench_lib.models import MODELS, choose_devices
from lossbench_lib.progress import Bars, count, duration, say
from lossbench_lib.records import Record
from lossbench_lib.spec import NAMED_TEXTS, Run, is_identified
from lossbench_lib.storage import DamagedFileError, load_arrays, save_arrays
from lossbench_lib.train import Snapshot
from lossbench_lib.workers import LocalWorkers, Slice, Workers

# Slices start short, so that the time left is soon known, and grow to this many seconds.
FIRST_SLICE, LONGEST_SLICE = 3.0, 30.0
MOST_DEATHS = 3
CHECKPOINT, WEIGHTS = ".checkpoint", ".safetensors"


def obtain(
    runs: Iterable[Run],
    device: str = "auto",
    retrain: bool = False,
    workers: int | None = None,
    scheduler: str | None = None,
) -> list[Record]:
    """A record for each run. `retrain` ignores the published ones, but not the user's own."""
    identified = [identify_run(run) for run in runs]
    train_missing(identified, device, retrain, workers, scheduler)
    return [find(run, retrain) or records.read(records.cache_path(run)) for run in identified]


def identify_run(run: Run, unit: str | None = None) -> Run:
    """Check the run's names, and write its text and its loss as its key needs them."""
    if run.model not in MODELS:
        raise unknown("model", run.model, MODELS)
    is_named = run.text in NAMED_TEXTS and unit is None
    if not (is_named or is_identified(run.text)):
        run = replace(run, text=corpora.prepare(run.text, unit).name)
    if run.then is not None:
        if parse(run.then)[0] not in BUILTIN:
            raise unknown("built-in loss", run.then, BUILTIN)
        run = replace(run, then=identify_run(Run(loss=run.then)).loss)
    if is_identified(run.loss):
        return run
    variants = identify(run.function or run.loss, lambda: corpora.load(run.text).vocabulary.classes)
    if len(variants) > 1:
        raise LossbenchError("One run takes one value of each argument. `compare` searches lists.")
    return variants[0].put_in(run)


def distinct(runs: Iterable[Run]) -> list[Run]:
    return list({run.key: run for run in runs}.values())


def find(run: Run, retrain: bool = False) -> Record | None:
    return (None if retrain else records.find_published(run)) or records.find_own(run)


def local_devices(device: str, scheduler: str | None) -> list[str]:
    """With a cluster, `device` is the workers' to check, and this machine needs no GPU."""
    return choose_devices("cpu" if scheduler else device)


def train_missing(
    runs: list[Run],
    device: str = "auto",
    retrain: bool = False,
    workers: int | None = None,
    scheduler: str | None = None,
    minutes: float | None = None,
) -> int:
    """Train identified runs in the order given. Return how many are left when time is up."""
    deadline = math.inf if minutes is None else time.monotonic() + 60 * minutes
    devices = local_devices(device, scheduler)
    missing = [run for run in distinct(runs) if not find(run, retrain)]
    if not missing:
        return 0
    is_long = missing[0].text in NAMED_TEXTS and missing[0].text != "builtin"
    if os.environ.get("LOSSBENCH_PUBLISHED_ONLY") and is_long:
        raise LossbenchError(
            f"No record is published for {missing[0].label}. Train it with `lossbench run`, "
            "and name the scale when you build the book."
        )
    texts = {name: corpora.load(name) for name in {run.text for run in missing}}
    jobs = [_Job(run, texts[run.text]) for run in missing]
    pool: Workers
    if scheduler:
        pool = ClusterWorkers(scheduler, device, workers)
    else:
        pool = LocalWorkers(worker_slots([(job.run, job.corpus) for job in jobs], devices, workers))
    with contextlib.closing(pool), Bars() as bars:
        try:
            return _Dispatcher(jobs, pool, bars, deadline).run()
        finally:
            for job in jobs:
                job.lock.release()


@dataclass(eq=False)
class _Job:
    run: Run
    corpus: Corpus
    checkpoint: Snapshot | None = None
    steps_done: int = 0
    deaths: int = 0
    steps: int = field(init=False)

    def __post_init__(self) -> None:
        self.steps = Schedule.of(self.run, self.corpus).steps
        self.path = records.cache_path(self.run, CHECKPOINT)
        self.lock = FileLock(self.path.with_suffix(".lock"), timeout=0)

    def claim(self) -> bool:
        """Take the run and its checkpoint, unless another command has it."""
        try:
            self.lock.acquire()
        except Timeout:
            return False
        if self.path.exists():
            try:
                self.checkpoint = Snapshot(*load_arrays(self.path))
                records.check_format(self.checkpoint.facts, self.path)
                self.steps_done = self.checkpoint.facts["steps"]
                say(f"{self.run.label}: resuming at step {self.steps_done:,}")
            except DamagedFileError as error:
                say(f"{error} Starting the run again.")
        return True

    def store(self, result: Slice) -> None:
        self.steps_done = result.steps
        self.checkpoint = None if result.record else result.snapshot
        path = self.path.with_suffix(WEIGHTS) if result.record else self.path
        save_arrays(path, result.snapshot.arrays, result.snapshot.facts)
        if result.record:
            result.record.write(records.cache_path(self.run))
            self.path.unlink(missing_ok=True)


class _Dispatcher:
    def __init__(self, jobs: list[_Job], pool: Workers, bars: Bars, deadline: float) -> None:
        self.pool, self.bars, self.deadline = pool, bars, deadline
        self.waiting, self.total, self.finished = list(jobs), len(jobs), 0
        self.running: dict[Future[Slice], tuple[int, _Job]] = {}
        self.forecast = Forecast(pool.forecast_device)
        self.started, self.is_measured = time.monotonic(), False

    def run(self) -> int:
        workers = f"{count(self.pool.slots(), 'worker')} ({self.pool.place})"
        say(
            f"Training {count(self.total, 'run')} on {workers}: about {duration(self.time_left())}."
        )
        while self.fill_slots() or self.running:
            self.show()
            if not self.running:
                time.sleep(0.5)  # another command has the rest
            for future in wait(self.running, timeout=1, return_when=FIRST_COMPLETED).done:
                self.collect(future)
        return self.total - self.finished

    def fill_slots(self) -> bool:
        """Start what can be started. Return whether to wait for runs that another command has."""
        is_elsewhere = False
        for job in list(self.waiting):
            free = set(range(self.pool.slots())) - {slot for slot, _ in self.running.values()}
            if not free:
                break
            if not self.may_start(job):
                continue
            if not job.claim():
                is_elsewhere = True
                continue
            self.waiting.remove(job)
            if records.find_own(job.run):
                self.finish(job)
            else:
                self.submit(min(free), job)
        return is_elsewhere

    def may_start(self, job: _Job) -> bool:
        available = self.deadline - time.monotonic()
        # A first guess can be far off, so it only rules out what is hopeless.
        allowance = 1 if self.is_measured else 3
        return available > 0 and (job.path.exists() or self.cost(job) <= allowance * available)

    def submit(self, slot: int, job: _Job) -> None:
        now = time.monotonic()
        seconds = min(max(FIRST_SLICE, now - self.started), LONGEST_SLICE, self.deadline - now)
        future = self.pool.submit(slot, job.run, job.corpus, job.checkpoint, seconds)
        self.running[future] = slot, job

    def collect(self, future: Future[Slice]) -> None:
        slot, job = self.running.pop(future)
        if (error := CancelledError() if future.cancelled() else future.exception()) is not None:
            if not self.pool.recover(slot, error):
                raise error
            job.deaths += 1
            if job.deaths >= MOST_DEATHS:
                raise LossbenchError(
                    f"The worker died {MOST_DEATHS} times on {job.run.label}, perhaps for lack of "
                    "memory. Run the command again with fewer --workers: it resumes."
                ) from error
            say(f"{job.run.label}: its worker died. Going on from step {job.steps_done:,}.")
        else:
            result, job.deaths = future.result(), 0
            job.store(result)
            self.forecast.learn(job.run, job.corpus, result.new_steps, result.seconds)
            self.is_measured = True
            if result.record:
                outcome = f"validation CEL {result.record.final('validation')['cel']:.3f}"
                say(f"{job.run.label}: {outcome}{', diverged' * result.record['diverged']}")
                return self.finish(job)
        if time.monotonic() < self.deadline:
            self.submit(slot, job)

    def finish(self, job: _Job) -> None:
        self.finished += 1
        job.lock.release()
        self.bars.remove(job.run.key)

    def cost(self, job: _Job) -> float:
        return (job.steps - job.steps_done) * self.forecast.step_seconds(job.run, job.corpus)

    def time_left(self) -> float:
        costs = [
            *map(self.cost, self.waiting),
            *(self.cost(job) for _, job in self.running.values()),
        ]
        return max([sum(costs) / self.pool.slots(), *costs])

    def show(self) -> None:
        left, spent = self.time_left(), time.monotonic() - self.started
        if self.total > 1:
            label = f"{self.finished} of {self.total} runs done"
            self.bars.show("all", label, spent / (spent + left + 1e-9), left)
        for _, job in self.running.values():
            self.bars.show(job.run.key, job.run.label, job.steps_done / job.steps, self.cost(job))
