"""A prepared corpus: its vocabulary, its token arrays and its split."""

import hashlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lossbench_lib.corpus.rules import spell_prompt
from lossbench_lib.errors import LossbenchError
from lossbench_lib.spec import digest

# One index serves as start, end and padding. The start is only ever read and the end only ever
# predicted, so they share no weight, and both protocols can begin from the same weights.
BOUNDARY = 0
MOST_SYMBOLS = 8192
FEWEST_SENTENCES = 20
# Weights, split, order and samples each draw from their own stream.
_STREAMS = ("weights", "split", "order", "samples")


def random_stream(purpose: str, *seeds: int) -> np.random.RandomState:
    """`RandomState` is the one generator whose draws NumPy promises never to change."""
    return np.random.RandomState([_STREAMS.index(purpose), *seeds])


@dataclass(frozen=True)
class Vocabulary:
    """Token i + 1 is `alphabet[i]`."""

    alphabet: str
    rule: str

    @property
    def classes(self) -> int:
        return len(self.alphabet) + 1

    def encode(self, prompt: str) -> list[int]:
        spelt = spell_prompt(prompt, self.rule)
        if unseen := sorted(set(spelt) - set(self.alphabet)):
            names = ", ".join(f"{symbol!r} (U+{ord(symbol):04X})" for symbol in unseen)
            raise LossbenchError(f"The model has never seen {names}. Take it out of the prompt.")
        return [self.alphabet.index(symbol) + 1 for symbol in spelt]

    def decode(self, tokens: Sequence[int] | np.ndarray) -> str:
        """The boundary becomes a line break, which no sentence holds."""
        return self._symbols[np.asarray(tokens, int)].tobytes().decode("utf-32-le")

    @cached_property
    def _symbols(self) -> np.ndarray:
        return code_points("\n" + self.alphabet)


class Split(NamedTuple):
    """Sentence numbers."""

    train: np.ndarray
    validation: np.ndarray
    test: np.ndarray


@dataclass(frozen=True, eq=False)
class Corpus:
    name: str
    vocabulary: Vocabulary
    tokens: np.ndarray  # every sentence, each followed by the boundary
    starts: np.ndarray  # [sentences + 1]
    first_copy: np.ndarray  # for each sentence, the number of the first one with its text
    facts: dict[str, Any]  # what was dropped or cut, and the sentences of each file

    def __len__(self) -> int:
        return len(self.starts) - 1

    @cached_property
    def lengths(self) -> np.ndarray:
        return np.diff(self.starts) - 1

    @cached_property
    def longest(self) -> int:
        return int(self.lengths.max())

    @cached_property
    def is_unique(self) -> np.ndarray:
        return np.bincount(self.first_copy)[self.first_copy] == 1

    def sentence(self, number: int) -> str:
        return self.vocabulary.decode(
            self.tokens[self.starts[number] : self.starts[number + 1] - 1]
        )

    def split(self, sentences: int | None = None, drop_repeats: bool = False) -> Split:
        """80/10/10 of the first so many: of each ten in a row, two at random are held out.

        A sentence keeps its part whatever the count, the seed or the protocol, so runs that
        differ in those can be scored on sentences that none of them trained on.
        """
        count = len(self) if sentences is None else sentences
        if count > len(self):
            raise LossbenchError(
                f"The text has {len(self):,} sentences, fewer than {count:,}. Ask for fewer."
            )
        places = random_stream("split").rand(-(-count // 10), 10).argsort(axis=1).ravel()[:count]
        numbers = np.arange(count)
        if drop_repeats:
            numbers = numbers[self.first_copy[:count] == numbers]
        places = places[numbers]
        split = Split(numbers[places >= 2], numbers[places == 0], numbers[places == 1])
        if not all(map(len, split)):
            raise LossbenchError(
                f"{len(numbers)} sentences are too few to split in three. Use more text."
            )
        return split

    def digest(self) -> str:
        return digest([asdict(self.vocabulary), hashlib.sha256(self.tokens.data).hexdigest()])

    def dump(self, path: Path) -> None:
        """Write one sentence a line, but never over a file that holds something else."""
        blocks = np.array_split(self.tokens, len(self.tokens) // 2**22 + 1)
        data = b"".join(self.vocabulary.decode(block).encode() for block in blocks)
        if path.is_file() and path.read_bytes() not in (data, b""):
            raise LossbenchError(f"{path} already holds other text. Remove it, or name a new file.")
        path.write_bytes(data)

    def summary(self) -> dict[str, Any]:
        return {
            "sentences": len(self),
            "characters": int(self.lengths.sum()),
            "alphabet": self.vocabulary.alphabet,
            "symbols": self.vocabulary.classes,
            "longest": self.longest,
            "repeats": int((self.first_copy != np.arange(len(self))).sum()),
        } | {name: value for name, value in self.facts.items() if name != "files"}


def tokenise(name: str, rule: str, sentences: list[str], facts: dict[str, Any]) -> Corpus:
    """Number the characters in code point order, so that every machine agrees."""
    seen: dict[str, int] = {}
    first_copy = np.array(
        [seen.setdefault(each, at) for at, each in enumerate(sentences)], np.int32
    )
    if len(seen) < FEWEST_SENTENCES:
        remedy = "Use more text" + (", or --unit line for a list." if rule == "sentence" else ".")
        raise LossbenchError(
            f"{name} is too small: {len(seen)} different {'line' if rule == 'line' else 'sentence'}"
            f"s, where training needs {FEWEST_SENTENCES}. {remedy}"
        )
    blocks = ["\n".join(sentences[at : at + 4096]) + "\n" for at in range(0, len(sentences), 4096)]
    occurs = np.zeros(0x110000, bool)
    for block in blocks:
        occurs[code_points(block)] = True
    occurs[ord("\n")] = False
    symbols = np.flatnonzero(occurs)
    if len(symbols) > MOST_SYMBOLS:
        raise LossbenchError(
            f"{name} has {len(symbols):,} different symbols. The limit is {MOST_SYMBOLS:,}: "
            "remove the rare ones."
        )
    token_of = np.zeros(len(occurs), np.min_scalar_type(len(symbols)))
    token_of[symbols] = np.arange(1, len(symbols) + 1)
    tokens = np.concatenate([token_of[code_points(block)] for block in blocks])
    starts = np.cumsum([0, *(len(each) + 1 for each in sentences)], dtype=np.int64)
    vocabulary = Vocabulary("".join(map(chr, symbols)), rule)
    return Corpus(name, vocabulary, tokens, starts, first_copy, facts)


def code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le"), "<u4")
