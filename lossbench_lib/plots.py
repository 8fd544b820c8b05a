"""The book's style, each loss's colour, and the figures that chapters share."""

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import matplotlib as mpl
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator, NullFormatter

from lossbench_lib.records import Record, series

if TYPE_CHECKING:
    from lossbench_lib.search import Search

# Okabe and Ito's palette, which colour-blind readers can tell apart.
COLOURS = {"cel": "#0072B2", "bce": "#009E73", "mse": "#D55E00", "sl1": "#CC79A7"}
# For whatever is not one of those losses.
OTHER_COLOURS = ("#333333", "#E69F00", "#56B4E9", "#7B5EA7", "#8C6D31", "#999999")
THESIS_GREY = "#777777"
THESIS_STYLE: dict[str, Any] = {"color": THESIS_GREY, "markersize": 4, "label": "thesis"}
WIDTH = 7.5  # inches: the book's column


def use_style() -> None:
    sns.set_theme(context="notebook", style="ticks", palette=OTHER_COLOURS, font_scale=0.85)
    mpl.rcParams.update(
        {
            "figure.figsize": (WIDTH, 3.2),
            "figure.dpi": 120,
            "figure.constrained_layout.use": True,
            "font.family": "DejaVu Sans",  # comes with matplotlib, so it is the same everywhere
            "axes.spines.top": False,
            "axes.spines.right": False,
            "legend.frameon": False,
        }
    )


def label(loss: str) -> str:
    """`sl1(beta=0.25)` as the book writes it."""
    name, bracket, arguments = loss.rsplit("@", 1)[0].partition("(")
    if name not in COLOURS:
        return name + bracket + arguments
    return name.upper() + bracket + arguments.replace("beta=", "β = ")


def palette(losses: Sequence[str]) -> dict[str, str]:
    others = [loss for loss in losses if loss not in COLOURS]
    spare = OTHER_COLOURS * len(losses)
    return {loss: COLOURS.get(loss) or spare[others.index(loss)] for loss in losses}


def seeds(axes: Axes, finals: pd.DataFrame, column: str, losses: Sequence[str] = ()) -> None:
    """A dot for every run and a bar for each loss's mean. A run that overflowed is a triangle."""
    colours = palette(losses or list(finals["loss"].unique()))
    for place, (loss, colour) in enumerate(colours.items()):
        values = finals.loc[finals["loss"] == loss, column].to_numpy()
        across = place + np.linspace(-0.16, 0.16, len(values) + 2)[1:-1]
        finite = np.isfinite(values)
        axes.scatter(across[finite], values[finite], 16, colour, zorder=3)
        top = axes.get_xaxis_transform()
        axes.plot(across[~finite], np.ones((~finite).sum()), "^", color=colour, transform=top)
        if len(values) and finite.all():
            axes.hlines(values.mean(), place - 0.24, place + 0.24, colour)
    axes.set_xticks(range(len(colours)), map(label, colours))
    axes.set_xlabel("trained with")


def curves(axes: Axes, points: pd.DataFrame, x: str, y: str, **style: Any) -> None:
    """A line for every run, in its loss's colour. Each loss enters the legend once."""
    for loss, colour in palette(list(points["loss"].unique())).items():
        for at, (_, run) in enumerate(points[points["loss"] == loss].groupby("seed")):
            line: dict[str, Any] = {"color": colour, "label": None if at else label(loss)} | style
            axes.plot(run[x], run[y], **line)
    axes.set_xlabel(x)


def searches(axes: Axes, found: "dict[str, Search]") -> None:
    """Each loss's trials against their rate. The best has a ring; one that diverged is above."""
    top = axes.get_xaxis_transform()
    for at, (loss, colour) in enumerate(palette(list(found)).items()):
        trials = sorted(found[loss].trials, key=lambda trial: trial.rate)
        costs = [np.nan if trial.record["diverged"] else trial.cost for trial in trials]
        rates = np.array([trial.rate for trial in trials])
        axes.plot(rates, costs, ".-", color=colour, linewidth=1, label=label(loss))
        height = 1.04 + 0.03 * at
        for rate in rates[np.isnan(costs)]:  # an empty line without clipping breaks the layout
            axes.plot(rate, height, "^", color=colour, transform=top, markersize=5, clip_on=False)
        axes.scatter(found[loss].best.rate, found[loss].best.cost, 60, "none", edgecolors=colour)
    axes.set(xscale="log", xlabel="learning rate", ylabel="tempered validation bits")
    if any(trial.record["diverged"] for each in found.values() for trial in each.trials):
        axes.text(0.02, 1.04, "diverged:", color=THESIS_GREY, transform=axes.transAxes)
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter(NullFormatter())


def training_and_validation(results: Sequence[Record]) -> None:
    """A column for each run, and a row each for the CEL and SL1 measures, as the thesis has it."""
    _, panels = plt.subplots(2, len(results), figsize=(WIDTH, 4.6), sharex=True, sharey="row")
    for column, record in zip(panels.T, results, strict=True):
        for axes, metric in zip(column, ("cel", "sl1"), strict=True):
            for split, name, line in (
                ("train", "training", "--"),
                ("validation", "validation", "-"),
            ):
                curves(axes, series([record], split), "epoch", metric, linestyle=line, label=name)
            axes.set_ylabel(label(metric) + " (nats)" * (metric == "cel"))
            axes.label_outer()
        column[0].set_title(f"trained with {label(record.run.loss)}")
    panels[0, 0].legend()


def insides(arms: dict[str, Sequence[Record]]) -> None:
    """A column for each arm and a line for each run: its loss, and what the optimiser met."""
    rows = {
        "cel": ("training CEL\n(nats)", "linear"),
        "gradient_norm_peak": ("largest gradient\n÷ the first", "log"),
        "saturation": ("share of\nsaturated outputs", "linear"),
        "step_size": ("Adam's step\n(RMS)", "log"),
    }
    _, panels = plt.subplots(len(rows), len(arms), figsize=(WIDTH, 6.2), sharex=True, sharey="row")
    for column, (name, results) in zip(panels.T, arms.items(), strict=True):
        points = series(results, "curves")
        first = {each.run.seed: each["first_steps"]["gradient_norm"][0] for each in results}
        points["gradient_norm_peak"] /= points["seed"].map(first)
        for axes, (trace, (words, spacing)) in zip(column, rows.items(), strict=True):
            curves(axes, points, "step", trace, linewidth=0.6)
            axes.set(ylabel=words, yscale=spacing)
            axes.label_outer()
        column[0].set_title(name)


def baselines(axes: Axes, bits: dict[str, float]) -> None:
    """Named levels across a plot of bits per character."""
    for name, value in bits.items():
        axes.axhline(value, color=THESIS_GREY, linestyle=":", linewidth=1)
        axes.text(1.01, value, name, transform=axes.get_yaxis_transform(), va="center")
    axes.set_ylabel("bits per character")


def for_script(value: Any) -> str:
    """JSON without a `<`, so that no text in it can close its script."""
    return json.dumps(value, separators=(",", ":")).replace("<", "\\u003c")


def interactive(figure: dict[str, Any], name: str, description: str) -> None:
    """Show a plotly figure, given as lists and dictionaries, in the book and in JupyterLab."""
    from IPython.display import display

    data = for_script(figure | {"config": {"responsive": True, "displayModeBar": False}})
    markup = (
        f'<div id="{name}" role="group" aria-label="{description}"></div>'
        '<script src="../_static/plotly.min.js"></script>'
        f'<script>Plotly.newPlot("{name}", {data})</script>'
    )
    display({"application/vnd.plotly.v1+json": figure, "text/html": markup}, raw=True)
