"""What a model writes under each decoder, measured against its training text.

The measures need the books, so those of the published models are published too.
"""

import json
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from lossbench_lib import corpus as corpora
from lossbench_lib import evidence, experiments, runner, saved
from lossbench_lib.corpus.batches import Schedule
from lossbench_lib.corpus.tokens import code_points
from lossbench_lib.sampling import LENGTH, Sample, TrainingText, loop_start
from lossbench_lib.spec import Run
from lossbench_lib.storage import RESULTS, write_json

PUBLISHED = RESULTS / "decoding.json"
# Temperature and top-p.
DECODERS = {
    "greedy": (0.0, 1.0),
    "temperature 0.5": (0.5, 1.0),
    "nucleus 0.9": (1.0, 0.9),
    "temperature 1": (1.0, 1.0),
}
# A control: these again, with the odds of ending raised by more than the padding lowers them.
EAGER = {"greedy, eager": "greedy", "temperature 1, eager": "temperature 1"}
EAGERNESS = 30
REAL = "real text"
PROMPTS = 100
PROMPT_WORDS = 3
# A loop shows only once it has come round twice, and the thesis's 200 characters hide long ones.
FOLLOWED = 1000


def study(runs: Sequence[Run], device: str = "auto", retrain: bool = False) -> pd.DataFrame:
    """A row for each run's `key`, decoder and prompt. `REAL` is how the sentence really went on."""
    found = {} if retrain or not PUBLISHED.exists() else json.loads(PUBLISHED.read_bytes())
    missing = [run for run in map(runner.identify_run, runs) if run.key not in found]
    untrained = [run for run in missing if retrain or not saved.find_weights(run)]
    for run in untrained:
        saved.forget_without_weights(run)
    runner.obtain(untrained, device, retrain=True)
    found |= {run.key: measure(run) for run in missing}
    return pd.concat([pd.DataFrame(found[run.key]).assign(key=run.key) for run in runs])


def measure(run: Run) -> dict[str, list[Any]]:
    corpus, writer = corpora.load(run.text), saved.open_model(run)
    schedule = Schedule.of(run, corpus)
    held_out = schedule.split.validation[corpus.is_unique[schedule.split.validation]]
    sentences = [*map(corpus.sentence, held_out[:: max(1, len(held_out) // PROMPTS)][:PROMPTS])]
    prompts = [" ".join(each.split()[:PROMPT_WORDS]) + " " for each in sentences]
    written = {name: writer.write(prompts, *how, FOLLOWED) for name, how in DECODERS.items()}
    writer.model.readout.bias.data[corpora.BOUNDARY] += math.log(EAGERNESS)
    written |= {
        name: writer.write(prompts, *DECODERS[how], FOLLOWED) for name, how in EAGER.items()
    }
    written[REAL] = [
        cut(Sample(prompt, whole, ended=True), FOLLOWED)
        for prompt, whole in zip(prompts, sentences, strict=True)
    ]
    training = TrainingText(corpus, schedule.sentences_seen())
    known = np.sort(stretches(training.text))

    def describe(sample: Sample) -> dict[str, Any]:
        start = cut(sample, LENGTH)
        return training.describe(start) | {
            "copies": has_any(known, stretches(start.text)),
            "loops": not sample.ended and loop_start(sample.text) is not None,
            "ends": sample.ended,
            "full_stop": any(mark in sample.text[len(sample.prompt) :] for mark in ".?!"),
            "length": len(sample.text),
        }

    rows = [
        {"decoder": decoder, "number": at} | describe(sample)
        for decoder, samples in written.items()
        for at, sample in enumerate(samples)
    ]
    return {name: [row[name] for row in rows] for name in rows[0]}


def cut(sample: Sample, length: int) -> Sample:
    """The sample as it stood after `length` steps."""
    stop = len(sample.prompt) + length
    return Sample(sample.prompt, sample.text[:stop], sample.ended and len(sample.text) < stop)


def stretches(text: str, length: int = evidence.SHORTEST_COPY) -> np.ndarray:
    """A 64-bit hash of each stretch: searching the books for each sample takes half a second."""
    codes = code_points(text)
    hashes = np.zeros(max(0, len(codes) - length + 1), np.uint64)
    for offset in range(length):
        hashes *= np.uint64(1_000_003)
        hashes += codes[offset : offset + len(hashes)]
    return hashes


def has_any(ordered: np.ndarray, asked: np.ndarray) -> bool:
    return bool((ordered.searchsorted(asked, "right") > ordered.searchsorted(asked)).any())


if __name__ == "__main__":
    write_json(PUBLISHED, {run.key: measure(run) for run in experiments.grid("decoders", "cpu")})
