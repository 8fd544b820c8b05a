"""Sentences coloured by each model's surprise, as HTML that needs no network and no kernel."""

import copy
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from lossbench_lib import plots
from lossbench_lib.chapter import Html
from lossbench_lib.corpus import BOUNDARY
from lossbench_lib.errors import LossbenchError
from lossbench_lib.sampling import Writer

LIKELIEST = 5
END = "∎"


@torch.no_grad()
def read(writer: Writer, sentence: str) -> list[dict[str, Any]]:
    """For each character and the end: the `bits` that it cost, and the `likeliest` in its place.

    A model with no start symbol is given the first character, which therefore has neither.
    """
    if not (tokens := writer.vocabulary.encode(sentence)):
        raise LossbenchError("A sentence is empty. Give the model something to read.")
    tokens = [BOUNDARY] * writer.start_symbol + tokens + [BOUNDARY]
    symbols = END + writer.vocabulary.alphabet
    # In float64, so that every processor rounds to the same digits.
    logits = copy.deepcopy(writer.model).double()(torch.tensor(tokens[:-1])[:, None])[0][:, 0]
    places: list[dict[str, Any]] = [] if writer.start_symbol else [{"symbol": symbols[tokens[0]]}]
    for target, p in zip(tokens[1:], logits.softmax(-1), strict=True):
        likeliest = p.argsort(descending=True)[:LIKELIEST].tolist()
        places.append(
            {
                "symbol": symbols[target],
                "bits": round(abs(float(p[target].clamp(min=1e-300).log2())), 2),
                "likeliest": [[symbols[each], round(float(p[each]), 3)] for each in likeliest],
            }
        )
    return places


def show(writers: Mapping[str, Writer], sentences: Sequence[str]) -> Html:
    """A switch between the models, by name, and their likeliest characters at any place."""
    colours = plots.palette(list(writers))
    models = [
        {
            "name": plots.label(name),
            "colour": colours[name],
            "sentences": [read(writer, sentence) for sentence in sentences],
        }
        for name, writer in writers.items()
    ]
    template = Path(__file__).with_suffix(".html").read_text(encoding="utf-8")
    return Html(template.replace("MODELS", plots.for_script(models)))
