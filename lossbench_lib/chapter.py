"""What every chapter needs: a checked start, numbers for its prose, and tables."""

import ast
import html
import os
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import pandas as pd
from IPython import get_ipython

from lossbench_lib import plots
from lossbench_lib.errors import LossbenchError, unknown

QUOTED = "application/json"


def begin() -> None:
    """Check papermill's parameters, take one core and set the book's style."""
    if shell := get_ipython():
        check_parameters(shell.user_ns["In"])
    # Small models are several times slower on threads that share their cores.
    os.environ["OMP_NUM_THREADS"] = "1"
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)
    plots.use_style()


def check_parameters(cells: list[str]) -> None:
    """papermill only warns of a misspelt name, and passes `false` on as a string, which is true."""
    for at, cell in enumerate(cells):
        if cell.startswith("# Parameters\n"):
            defaults = _assignments(cells[at - 1])
            for name, value in _assignments(cell).items():
                if name not in defaults:
                    raise unknown("parameter", name, defaults)
                if type(value) is not type(defaults[name]):
                    raise LossbenchError(
                        f"The parameter {name} cannot be {value!r}. "
                        f"Give it a value like {defaults[name]!r}."
                    )


def _assignments(source: str) -> dict[str, Any]:
    lines = (line for line in ast.parse(source).body if isinstance(line, ast.Assign))
    return {ast.unparse(line.targets[0]): ast.literal_eval(line.value) for line in lines}


def quote(**texts: str) -> None:
    """Name formatted values, so that the prose can say {glue:text}`name` above or below here."""
    from IPython.display import display
    from myst_nb import glue

    for name, text in texts.items():
        glue(name, _Text(text), display=False)
    # JupyterLab leaves the names in the prose as they are, so list their values there.
    layout = {QUOTED: {"expanded": True, "root": "quoted in the prose"}}
    display({QUOTED: texts}, raw=True, metadata=layout)


@dataclass(frozen=True, repr=False)
class _Text:
    text: str

    def __repr__(self) -> str:
        return repr(self.text)  # myst-nb evaluates it, and would read 2,000 as a pair


@dataclass(frozen=True, repr=False)
class Html:
    """An output whose plain form is the same in every run."""

    markup: str

    def _repr_html_(self) -> str:
        return self.markup

    def __repr__(self) -> str:
        return "<HTML>"


def table(
    frame: pd.DataFrame, caption: str = "", digits: int = 3, index: bool = True, prose: bool = False
) -> Html:
    """A table whose cells stay text, and which scrolls sideways on a phone. Prose is set left."""
    markup = frame.to_html(
        border=0, index=index, na_rep="–", float_format=lambda value: number(value, digits)
    )
    if caption:
        markup = markup.replace(">", f"><caption>{html.escape(caption)}</caption>", 1)
    return Html(f'<div class="scrolls{" prose" * prose}" tabindex="0">{markup}</div>')


def number(value: float, digits: int = 3, signed: bool = False) -> str:
    """With a true minus sign, and none before a zero."""
    return f"{value:{'+' * signed}z,.{digits}f}".replace("-", "−").replace("inf", "∞")


def by_loss(values: pd.Series, digits: int = 2) -> str:
    """Values indexed by loss, as a phrase: 1.00 for CEL, 2.00 for BCE and 3.00 for MSE."""
    return listed(
        f"{number(value, digits)} for {plots.label(loss)}" for loss, value in values.items()
    )


def listed(items: Iterable[object]) -> str:
    """As prose has it: a, b and c."""
    *others, last = map(str, items)
    return f"{', '.join(others)} and {last}" if others else last


def interval(low: float, high: float, digits: int = 3) -> str:
    return f"{number(low, digits, signed=True)} to {number(high, digits, signed=True)}"
