"""The one training loop. It can stop after any step and go on from a checkpoint."""

import math
import time
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lossbench_lib import history
from lossbench_lib.corpus import Corpus
from lossbench_lib.corpus.batches import Batch, Schedule, make_batch
from lossbench_lib.errors import LossbenchError
from lossbench_lib.evaluate import Evaluator, four_losses, report_weight
from lossbench_lib.losses.checking import describe
from lossbench_lib.losses.objective import objectives
from lossbench_lib.models import Backend, CharacterModel, choose_backend
from lossbench_lib.optimiser import Adam
from lossbench_lib.provenance import software
from lossbench_lib.records import FORMAT, Record, make_record
from lossbench_lib.sampling import Writer, recorded_samples
from lossbench_lib.spec import THESIS_LOSSES, Run
from lossbench_lib.storage import Arrays

# The host checks for an overflow only this often, so that a GPU is not kept waiting.
CHECK_EVERY = 25
# A run that ends this many nats behind a uniform guess counts as diverged.
DIVERGENCE_MARGIN = 0.1
_SATURATED = 0.95


@dataclass(frozen=True)
class Snapshot:
    """Arrays and JSON facts: a checkpoint, or a finished model's weights."""

    arrays: Arrays
    facts: dict[str, Any]

    def part(self, prefix: str) -> Arrays:
        named = self.arrays.items()
        return {name[len(prefix) :]: each for name, each in named if name.startswith(prefix)}


class Pass(NamedTuple):
    batch: Batch
    hidden: Tensor
    logits: Tensor
    loss: Tensor
    gradients: list[Tensor]


class Trainer:
    def __init__(
        self,
        run: Run,
        corpus: Corpus,
        device: str = "cpu",
        checkpoint: Snapshot | None = None,
        backend: Backend | None = None,
    ) -> None:
        self.run, self.corpus, self.schedule = run, corpus, Schedule.of(run, corpus)
        self.backend = backend or choose_backend(run, device, self.schedule.steps)
        classes, saved = corpus.vocabulary.classes, checkpoint or Snapshot({}, {})
        self.model = CharacterModel.of(run, classes, saved.part("weights/") or None)
        self.model.to(self.backend.device)
        self.adam = Adam(self.model, run, saved.part("adam/"))
        self.objectives = objectives(run, classes)
        self.score = four_losses(run.protocol, self.backend.tuned)
        self.evaluator = Evaluator(self.model, self.backend, corpus, run.protocol)

        self.trace: list[np.ndarray] = list(saved.arrays.get("trace", ()))
        self.unread: list[Tensor] = []
        self.validations: list[dict[str, float]] = saved.facts.get("validations", [])
        self.overflowed: bool = saved.facts.get("overflowed", False)
        self.seconds: float = saved.facts.get("seconds", 0.0)
        self.environments: list[dict[str, str]] = saved.facts.get("environments", [])
        if (here := self.backend.describe() | software()) not in self.environments:
            self.environments.append(here)

    @property
    def steps(self) -> int:
        return len(self.trace) + len(self.unread)

    @property
    def is_done(self) -> bool:
        return self.overflowed or self.steps == self.schedule.steps

    def differentiate(self, number: int | None = None) -> Pass:
        """Forward and backward over the schedule's next batch, or the one with this number."""
        sentences = self.schedule.sentences(self.steps if number is None else number)
        batch = make_batch(self.corpus, sentences, self.run.protocol, self.backend.device)
        hidden, logits = self.backend.forward(self.model, batch)  # [N, W], [N, C]
        loss = (self._losses(logits, batch.targets) * batch.weights).sum()
        gradients = [each.contiguous() for each in torch.autograd.grad(loss, self.adam.weights)]
        return Pass(batch, hidden, logits, loss, gradients)

    def _losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        objective = self.objectives[2 * self.steps >= self.schedule.steps]
        if self.run.function is None:
            return objective(logits, targets)
        # A user's loss may draw random numbers. Seeded by the step, they survive a restart.
        torch.manual_seed(self.run.seed * 1_000_003 + self.steps)
        try:
            return objective(logits, targets)
        except Exception as error:
            if not logits.isfinite().all():  # the run has diverged, which is a result
                return logits.sum(-1)
            fault, place = describe(error)
            raise LossbenchError(
                f"At step {self.steps + 1} of {self.run.label}, the loss {fault}{place}. Mend it."
            ) from None

    def step(self, number: int | None = None) -> None:
        protocol = self.run.protocol
        batch, hidden, logits, loss, gradients = self.differentiate(number)
        norm = torch.nn.utils.get_total_norm(gradients)
        if protocol.clip_norm is not None:
            torch._foreach_mul_(gradients, (protocol.clip_norm / (norm + 1e-6)).clamp(max=1))
        self.adam.step(gradients)

        with torch.no_grad():
            # A prime stride, so that the sample does not follow one row of the batch.
            saturation = (hidden[::61].abs() > _SATURATED).float().mean()
            weight = loss.new_full((), report_weight(protocol, batch))
            row = [
                loss,
                *self.score(logits, batch),
                norm,
                *self.adam.last_step(),
                saturation,
                weight,
            ]
            self.unread.append(torch.stack(row))

    def advance(self, seconds: float = math.inf) -> None:
        """Train to the end, or to the first step that ends after `seconds`."""
        started = time.monotonic()
        while not self.is_done:
            self.step()
            validate = self.steps in self.schedule.validation_steps
            if validate or self.steps % CHECK_EVERY == 0:
                # Not the gradient's norm: that overflows first, and clipping then saves the run.
                self.overflowed = not all(each.isfinite().all() for each in self.adam.weights)
            if self.overflowed:
                self.validations.append(
                    {"step": self.steps} | dict.fromkeys(THESIS_LOSSES, math.inf)
                )
            elif validate:
                sentences = self.schedule.split.validation
                tracked = self.evaluator.tracked(sentences) if self.run.track_metrics else {}
                self.validations.append(
                    {"step": self.steps} | self.evaluator.losses(sentences) | tracked
                )
            if time.monotonic() - started >= seconds:
                break
        self.read_trace()  # waits for the device, so that the time is true
        self.seconds += time.monotonic() - started

    def read_trace(self) -> np.ndarray:
        """One row a step so far, with the columns of `history.TRACE`."""
        if self.unread:
            self.trace.extend(torch.stack(self.unread).cpu().numpy())
            self.unread.clear()
        return np.array(self.trace, np.float32).reshape(-1, len(history.TRACE))

    def checkpoint(self) -> Snapshot:
        arrays = {"trace": self.read_trace()}
        for prefix, part in (("weights/", self.model.weights()), ("adam/", self.adam.arrays())):
            arrays |= {prefix + name: each for name, each in part.items()}
        kept = ("validations", "overflowed", "seconds", "environments", "steps")
        return Snapshot(arrays, {"format": FORMAT} | {name: getattr(self, name) for name in kept})

    def weights(self) -> Snapshot:
        facts = {"run": self.run.to_json(), "vocabulary": asdict(self.corpus.vocabulary)}
        return Snapshot(self.model.weights(), {"format": FORMAT} | facts)

    def writer(self) -> Writer:
        model = CharacterModel.of(self.run, self.model.classes, self.model.weights())
        return Writer(model, self.corpus.vocabulary, self.run.protocol.start_symbol)

    def record(self) -> Record:
        """Score the finished model and write down all that the book may need of it."""
        started, split = time.monotonic(), self.schedule.split
        validation = {
            name: [each.get(name) for each in self.validations] for name in self.validations[0]
        }
        is_finite = math.isfinite(final_cel := self.validations[-1]["cel"])
        held_out = self.evaluator.held_out(split, self.run.score_test) if is_finite else {}
        samples = recorded_samples(self.writer(), self.corpus, self.schedule) if is_finite else []
        uniform = math.log(self.model.classes)
        return make_record(
            {
                "key": self.run.key,
                "run": self.run.to_json(),
                "environments": self.environments,
                "seconds": round(self.seconds + time.monotonic() - started, 1),
                "steps": self.steps,
                "diverged": not final_cel < uniform + DIVERGENCE_MARGIN,
                "data": {name: len(part) for name, part in split._asdict().items()}
                | {"classes": self.model.classes, "steps_per_epoch": self.schedule.steps_per_epoch},
                **history.condense(self.read_trace(), self.schedule),
                "validation": validation,
                "held_out": held_out,
                "samples": samples,
            }
        )
