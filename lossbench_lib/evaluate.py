"""Score a model on held-out sentences."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lossbench_lib.corpus import BOUNDARY, Corpus, Split
from lossbench_lib.corpus.batches import Batch, make_batch
from lossbench_lib.losses.builtin import cel
from lossbench_lib.losses.objective import builtin_under
from lossbench_lib.models import Backend, CharacterModel
from lossbench_lib.models.kernels import compiled, source_of
from lossbench_lib.spec import THESIS_LOSSES, Protocol

VALIDATION_BATCH = 64
CALIBRATION_BINS = 10
TEST_GROUPS = 20
# Every run on a text holds out the validation sentences among its first so many.
SHARED_SENTENCES = 10_000
_METRICS = ("bits_per_character", "accuracy", "brier", "entropy")
_MOST_LOGITS = 4_000_000  # held at once

Scorer = Callable[[Tensor, Batch], Tensor]


@functools.cache
def four_losses(protocol: Protocol, tuned: bool) -> Scorer:
    """A function that gives a batch's CEL, BCE, MSE and SL1 under the protocol's reduction."""
    losses = [builtin_under(protocol, name) for name in THESIS_LOSSES]

    def each(logits: Tensor, targets: Tensor) -> list[Tensor]:
        return [loss(logits, targets) for loss in losses]

    def plain(arguments: list[Tensor]) -> list[Tensor]:
        return each(*arguments)

    shapes: Any = [(torch.float32, ("rows", "classes")), (torch.int64, ("rows",))]
    identity = f"{THESIS_LOSSES} {protocol.float32_bce} {source_of(cel)}"
    score = compiled(each, shapes, identity) if tuned else plain

    def reduce(logits: Tensor, batch: Batch) -> Tensor:
        values = score([logits.detach().contiguous(), batch.targets])
        return (torch.stack(values) * batch.weights).sum(-1)

    return reduce


def report_weight(protocol: Protocol, batch: Batch) -> int:
    """How much a batch counts in a reported mean."""
    return 1 if protocol.batch_means else len(batch.targets)


@dataclass(frozen=True)
class Evaluator:
    model: CharacterModel
    backend: Backend
    corpus: Corpus
    protocol: Protocol

    @torch.no_grad()
    def losses(self, sentences: np.ndarray) -> dict[str, float]:
        """The four losses, as the protocol reports them."""
        score = four_losses(self.protocol, self.backend.tuned)
        if self.protocol.batch_means or self.protocol.padding:  # the grouping changes the mean
            outputs = self._outputs(sentences, self.protocol, VALIDATION_BATCH)
        else:
            outputs = self._text_outputs(sentences)
        scores, weights = zip(
            *((score(*each), report_weight(self.protocol, each[1])) for each in outputs),
            strict=True,
        )
        means = np.average(torch.stack(scores).cpu().numpy().astype(float), axis=0, weights=weights)
        return dict(zip(THESIS_LOSSES, means.tolist(), strict=True))

    @torch.no_grad()
    def held_out(self, split: Split, score_test: bool) -> dict[str, Any]:
        """Metrics over each character and each sentence's end, never over padding."""
        temperature = self.fit_temperature(split.validation)
        unique = split.validation[self.corpus.is_unique[split.validation]]
        report = {
            "temperature": temperature,
            "validation": self.metrics(split.validation, temperature),
            "comparable_bits": self.comparable_bits(unique),
            "shared_bits": self.comparable_bits(unique[unique < SHARED_SENTENCES]),
        }
        if score_test:
            report["test"] = self.metrics(split.test, temperature, TEST_GROUPS)
        return report

    def tracked(self, sentences: np.ndarray) -> dict[str, float]:
        """What a search chooses a checkpoint by: `raw_accuracy`, `tempered_brier` and so on."""
        forms = self.metrics(sentences, self.fit_temperature(sentences))
        return {f"{form}_{name}": float(forms[form][name]) for form in forms for name in _METRICS}

    @torch.no_grad()
    def fit_temperature(self, sentences: np.ndarray) -> float:
        """The divisor of the logits that minimises cross entropy, on an even sample if need be."""
        logit_count = (self.corpus.lengths[sentences] + 1).sum() * self.model.classes
        outputs = list(self._text_outputs(sentences[:: math.ceil(logit_count / _MOST_LOGITS)]))
        # Each class's lead over the target. Cross entropy's slope in 1/T is its expectation.
        leads = torch.cat([z - z.gather(1, batch.targets[:, None]) for z, batch in outputs])
        low, high = -12.0, 12.0  # ln T
        for _ in range(18):
            middle = (low + high) / 2
            too_sharp = ((leads * math.exp(-middle)).softmax(-1) * leads).sum() > 0
            low, high = (middle, high) if too_sharp else (low, middle)
        return math.exp((low + high) / 2)

    @torch.no_grad()
    def metrics(self, sentences: np.ndarray, temperature: float, groups: int = 1) -> dict[str, Any]:
        """Before and after the temperature. Groups of sentences give an interval over the text."""
        parts = np.array_split(sentences, min(groups, len(sentences)))
        sums = np.zeros((2, len(parts), CALIBRATION_BINS, len(_METRICS) + 2))
        for group, part in enumerate(parts):
            for logits, batch in self._text_outputs(part):
                sums[0, group] += _sums_by_confidence(logits, batch.targets)
                sums[1, group] += _sums_by_confidence(logits / temperature, batch.targets)
        return {"raw": _summarise(sums[0]), "tempered": _summarise(sums[1])}

    @torch.no_grad()
    def comparable_bits(self, sentences: np.ndarray) -> float:
        """Bits for each character after the first, given that the sentence goes on."""
        nats, count = 0.0, 0
        for logits, batch in self._text_outputs(sentences):
            inside = (batch.inputs != BOUNDARY) & (batch.targets != BOUNDARY)
            nats += float(cel(logits[inside, 1:], batch.targets[inside] - 1).sum())
            count += int(inside.sum())
        return nats / count / math.log(2) if count else math.nan

    def _text_outputs(self, sentences: np.ndarray) -> Iterator[tuple[Tensor, Batch]]:
        by_length = sentences[np.argsort(self.corpus.lengths[sentences], kind="stable")]
        size = min(128, max(1, _MOST_LOGITS // (self.corpus.longest * self.model.classes)))
        return self._outputs(by_length, replace(self.protocol, padding=False), size)

    def _outputs(
        self, sentences: np.ndarray, protocol: Protocol, size: int
    ) -> Iterator[tuple[Tensor, Batch]]:
        for at in range(0, len(sentences), size):
            batch = make_batch(
                self.corpus, sentences[at : at + size], protocol, self.backend.device
            )
            yield self.backend.forward(self.model, batch)[1], batch


def _sums_by_confidence(logits: Tensor, targets: Tensor) -> np.ndarray:
    """For each bin of the top probability: the sums of `_METRICS`, of that probability and of 1."""
    log_p = logits.log_softmax(-1)
    p, log_target = log_p.exp(), log_p.gather(1, targets[:, None])[:, 0]
    confidence, guess = p.max(-1)
    columns = [
        -log_target / math.log(2),
        guess == targets,
        p.square().sum(-1) - 2 * log_target.exp() + 1,
        -(p * log_p).sum(-1) / math.log(2),
        confidence,
        torch.ones_like(confidence),
    ]
    bins = (confidence.nan_to_num() * CALIBRATION_BINS).long().clamp(max=CALIBRATION_BINS - 1).cpu()
    return np.stack([np.bincount(bins, each.cpu(), CALIBRATION_BINS) for each in columns], axis=1)


def _summarise(sums: np.ndarray) -> dict[str, Any]:
    """From sums [groups, bins, columns] to means, dividing once."""
    by_bin, by_group = sums.sum(axis=0).T, sums.sum(axis=1).T
    correct, (confidence, count) = by_bin[_METRICS.index("accuracy")], by_bin[-2:]
    summary: dict[str, Any] = {
        name: by_bin[column].sum() / count.sum() for column, name in enumerate(_METRICS)
    }
    summary["calibration_error"] = np.abs(confidence - correct).sum() / count.sum()
    summary["calibration"] = {
        "targets": count.astype(int),
        "confidence": confidence / count.clip(1),
        "accuracy": correct / count.clip(1),
    }
    if len(sums) > 1:
        means = {name: by_group[column] / by_group[-1] for column, name in enumerate(_METRICS)}
        summary["groups"] = {"targets": by_group[-1].astype(int)} | means
    return summary
