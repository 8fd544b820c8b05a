"""Two checks of a machine: against published records, and of a device against the CPU."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from lossbench_lib import corpus as corpora
from lossbench_lib import history, records
from lossbench_lib.corpus import Corpus
from lossbench_lib.errors import LossbenchError
from lossbench_lib.models import Backend, choose_devices
from lossbench_lib.models.backend import choose_dtype
from lossbench_lib.progress import say
from lossbench_lib.records import Record
from lossbench_lib.spec import THESIS_LOSSES, Run
from lossbench_lib.train import Trainer
from lossbench_lib.workers import use_one_core

# Relative errors. The manual's page on checks says what was measured.
RECORD_TOLERANCE = 2e-3
DEVICE_TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 5e-2}
# Large updates amplify rounding. So steps are compared only until their rates add up to this,
COMPARED_DISTANCE = 0.025
# and above this rate an error after an update counts less, in proportion.
GENTLE_RATE = 2e-3
# Updates × width². At the thesis's width a CPU needs up to a minute for each.
COMPARED_WORK = 5e6
_COMPARED = ("objective", *THESIS_LOSSES)


def verify_published(count: int | None, device: str) -> dict[str, float]:
    """Each checked record's error, by key. Raise at the first one beyond the tolerance."""
    device, published = choose_devices(device)[0], records.published()
    if not published:
        raise LossbenchError("No records are published, so there is nothing to verify.")
    use_one_core()
    published.sort(key=lambda record: (record.run.width, record.run.loss, record.run.seed))
    chosen = np.unique(np.linspace(0, len(published) - 1, count or len(published)).round())
    errors = {}
    for record in (published[int(index)] for index in chosen):
        error = errors[record["key"]] = record_error(record, corpora.load(record.run.text), device)
        say(f"{record.run.label}: {error:.3%}")
        if not error <= RECORD_TOLERANCE:
            raise LossbenchError(
                f"Record {record['key']} is off by {error:.2%}, beyond {RECORD_TOLERANCE:.1%}. "
                "Compare your library versions and commit with those that it names."
            )
    return errors


def record_error(record: Record, corpus: Corpus, device: str) -> float:
    """Train the first steps again. Return the largest relative error in any loss."""
    trainer = Trainer(record.run, corpus, device)
    rate = record.run.rate * max(1, record.run.hidden_rate)
    updates = int(min(COMPARED_DISTANCE / rate, COMPARED_WORK / record.run.width**2))
    stored = np.array([record["first_steps"][name][: updates + 1] for name in _COMPARED]).T
    for _ in stored:
        trainer.step()
    fresh = trainer.read_trace()[:, [history.TRACE.index(name) for name in _COMPARED]]
    errors = np.abs(fresh / stored - 1)
    errors[1:] /= max(1, rate / GENTLE_RATE)
    return float(errors.max())


def check_backend(run: Run, corpus: Corpus, backend: Backend) -> float:
    """Raise unless each loss and each of its gradients is the CPU's. Return the largest error."""
    worst = 0.0
    for loss in THESIS_LOSSES:
        small = replace(run, loss=loss, function=None, batch_size=8)
        expected = _loss_and_gradients(small, corpus, Backend())
        # The compiler refuses to run while cuDNN's switches differ from each other.
        with nullcontext() if backend.tuned else _without_tf32():
            found = _loss_and_gradients(small, corpus, backend)
        for name, reference in expected.items():
            error = float((found[name] - reference).norm() / reference.norm())
            if not error <= DEVICE_TOLERANCE[backend.dtype]:
                raise LossbenchError(
                    f"On {backend.device}, {loss}'s {name} is off the CPU's by {error:.2%}. "
                    "Check the driver and PyTorch build, or use --device cpu."
                )
            worst = max(worst, error)
    return worst


def check_device(run: Run, corpus: Corpus, device: str) -> float:
    return check_backend(run, corpus, Backend(device, choose_dtype(run, device)))


def _loss_and_gradients(run: Run, corpus: Corpus, backend: Backend) -> dict[str, torch.Tensor]:
    trainer = Trainer(run, corpus, backend=backend)
    step = trainer.differentiate()
    names = [f"gradient of {name}" for name, _ in trainer.model.named_parameters()]
    values = zip(["value", *names], [step.loss, *step.gradients], strict=True)
    # In float64, because the squares of MSE's gradients are too small for float32.
    return {name: value.detach().cpu().double() for name, value in values}


@contextmanager
def _without_tf32() -> Iterator[None]:
    rnn: Any = torch.backends.cudnn.rnn
    before, rnn.fp32_precision = rnn.fp32_precision, "ieee"
    try:
        yield
    finally:
        rnn.fp32_precision = before
