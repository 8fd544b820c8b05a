"""Paired differences between the arms of an experiment, under the ledger's rules."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

from lossbench_lib import chapter, stats
from lossbench_lib.metrics import Metric
from lossbench_lib.records import Record

MARGIN = Metric.named("bits_per_character").margin


def by_arm(
    results: Sequence[Record], arms: Collection[Any], measure: Callable[[Record], float]
) -> pd.DataFrame:
    """[seeds, arms], from records in that order. Lower is better, and an overflow ranks worst."""
    values = np.array([measure(record) for record in results], float).reshape(-1, len(arms))
    return pd.DataFrame(stats.overflow_as_worst(values), columns=pd.Index(list(arms)))


def judge(differences: Mapping[str, ArrayLike], margin: float = MARGIN) -> pd.DataFrame:
    """A row for each difference, with its own interval and a verdict after Holm's correction."""
    estimates = [stats.estimate(each) for each in differences.values()]
    frame = pd.DataFrame(
        [(each.mean, *each.interval) for each in estimates],
        index=list(differences),
        columns=["mean", "low", "high"],
    )
    differs = stats.holm([each.p_different for each in estimates]) < stats.LEVEL
    is_small = stats.holm([each.p_within(margin) for each in estimates]) < stats.LEVEL
    frame["verdict"] = np.select(
        [is_small, differs & (frame["mean"] < 0), differs],
        ["about equal", "lower", "higher"],
        "inconclusive",
    )
    frame["differences"] = [np.asarray(each) for each in differences.values()]
    return frame


def judge_shares(differences: Mapping[str, ArrayLike], margin: float) -> pd.DataFrame:
    """For paired answers of yes or no, whose differences are 100, 0 or -100 points.

    One made-up pair each way keeps the interval honest when nearly all the pairs agree.
    """
    padded = {name: np.append(each, [100, -100]) for name, each in differences.items()}
    frame = judge(padded, margin)
    frame["differences"] = [np.asarray(each) for each in differences.values()]
    frame["mean"] = frame["differences"].map(np.mean)
    frame[["low", "high"]] = frame[["low", "high"]].clip(-100, 100)
    return frame


def phrase(row: pd.Series, digits: int = 3) -> str:
    mean = chapter.number(row["mean"], digits, signed=True)
    return f"{mean} (95% interval {chapter.interval(row['low'], row['high'], digits)})"


def table(judged: pd.DataFrame, caption: str, digits: int = 3) -> chapter.Html:
    columns = {
        "mean": [chapter.number(mean, digits, signed=True) for mean in judged["mean"]],
        "95% interval": [
            chapter.interval(row.low, row.high, digits) for row in judged.itertuples()
        ],
        "after Holm's correction": judged["verdict"],
    }
    return chapter.table(pd.DataFrame(columns, judged.index), caption)


def plot(axes: Axes, judged: pd.DataFrame, colours: Sequence[str] | str = "#333333") -> None:
    """Each row's mean and interval, over a tick for each of its differences."""
    places = range(len(judged))
    for place, differences in enumerate(judged["differences"]):
        axes.vlines(differences, place + 0.12, place + 0.34, "#999999", linewidth=0.8)
    axes.axvline(0, color="black", linewidth=0.8)
    axes.hlines(places, judged["low"], judged["high"], colours)
    axes.scatter(judged["mean"], places, 20, colours, zorder=3)
    axes.set_yticks(places, judged.index)
    axes.set_ylim(len(judged) - 0.5, -0.5)
