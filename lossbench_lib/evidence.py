"""How an experiment's chapter shows its records: their stamp, beside the thesis, and as samples."""

import html
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from lossbench_lib import experiments, records, survey
from lossbench_lib.chapter import Html, listed, number, quote, table
from lossbench_lib.plots import label
from lossbench_lib.progress import count
from lossbench_lib.records import Record
from lossbench_lib.search import SEARCH_SEED
from lossbench_lib.storage import RESULTS

# A shorter stretch of common words is in the training text by chance.
SHORTEST_COPY = 20
_TEXTS = {
    "builtin": "the built-in text",
    "gutenberg": "the thesis's books",
    "gutenberg:shakespeare": "Shakespeare",
    "fortunes:de": "German quotations",
}
_STATISTICS = {"mean": "mean", "sd": "std", "min": "min", "max": "max", "final": "mean"}


def conditions(results: Sequence[Record]) -> str:
    """The text, width, seeds and hardware of some runs."""

    def distinct(values: Any) -> str:
        return listed(sorted(set(values)))

    runs = [record.run for record in results]
    places = [each for record in results for each in record["environments"]]
    return (
        f"{distinct(_TEXTS.get(run.text, run.text) for run in runs)}, "
        f"width {distinct(run.width for run in runs)}, "
        f"{count(len({run.seed for run in runs}), 'seed')}, "
        f"on {distinct(each['hardware'] for each in places)} "
        f"in {distinct(each['precision'] for each in places)}"
    )


def stamp(results: Sequence[Record], scale: str, discussed: str) -> None:
    """Name the `stamp` for the top of the page. Its prose is about the scale `discussed`."""
    results = list({record["key"]: record for record in results}.values())
    own = sum(not record.published for record in results)
    sentences = [f"Scale {scale}: {count(len(results), 'run')} on {conditions(results)}."]
    if scale == "quick":
        sentences.append("This is a rehearsal, far too small to be a finding about the thesis.")
    if own:
        sentences.append(f"{own} of the runs were trained here.")
    if own or scale != discussed:
        sentences.append(
            "The numbers and verdicts on this page are those of these runs, but the discussion "
            f"is of the published runs at scale {discussed}."
        )
    quote(stamp=" ".join(sentences))


def beside_published(results: Sequence[Record], experiment: str) -> Html | None:
    """Runs that were trained here, beside the published ones. Nothing, if either is missing."""
    if not (own := [record for record in results if not record.published]):
        return None
    same = [records.find_published(record.run) for record in own]
    found = same if all(same) else map(records.find_published, experiments.grid(experiment))
    if not (published := [each for each in found if each and each.run.seed != SEARCH_SEED]):
        return None

    def summary(part: list[Record]) -> pd.DataFrame:
        values = records.finals(part)["validation_cel"].groupby(_arms(part), sort=False)
        return values.agg(["count", "mean", "min", "max"])

    frame = pd.concat({"trained here": summary(own), "published": summary(published)}, axis=1)
    caption = f"Validation CEL. Here: {conditions(own)}. Published: {conditions(published)}."
    return table(frame, caption)


def _arms(results: Sequence[Record]) -> pd.Series:
    """Each run's loss, and whatever else varies but for the seed and a searched rate."""
    runs = pd.json_normalize([record["run"] for record in results]).map(str)
    names = runs.pop("loss").map(label)
    for field, values in runs.drop(columns=["seed", "rate"]).items():
        if values.nunique() > 1:
            names += f", {field}=" + values
    return names


def beside_baselines(results: Sequence[Record]) -> Html:
    columns = {
        "bits_per_character": "bits",
        "temperature": "fitted temperature",
        "tempered_bits": "bits after it",
        "accuracy": "accuracy",
    }
    means = records.finals(results).groupby("loss", sort=False)[list(columns)].mean()
    counting = pd.DataFrame({"bits": survey.baselines(results[0].run)})
    return table(
        pd.concat([means.rename(index=label, columns=columns), counting]),
        "Means on validation text without its padding, beside three counting models of the same "
        "training sentences. A temperature above 1 corrects over-confidence.",
    )


def thesis(name: str) -> pd.DataFrame:
    """One of the thesis's tables (Kirchner 2022), a row a number, with our names for the losses."""
    rows = pd.read_csv(RESULTS / "thesis.csv", dtype={"table": str}).query("table == @name")
    is_swept = (rows["trained_with"] == "SL1") & (rows["beta"] != 0.5)
    loss = rows["trained_with"].str.lower()
    loss = loss.where(~is_swept, "sl1(beta=" + rows["beta"].astype(str) + ")")
    return rows.assign(loss=loss, column=rows["split"] + "_" + rows["metric"].str.lower())


def beside_thesis(results: Sequence[Record], name: str, form: str, caption: str) -> Html:
    """The thesis's table with ours in it. `form` sets out a cell, as in "{mean} ({sd})"."""
    finals = records.finals(results)
    cells: dict[tuple[str, str], dict[tuple[str, str], str]] = {}
    for (loss, column), rows in thesis(name).groupby(["loss", "column"], sort=False):
        theirs = dict(zip(rows["statistic"], rows["value"], strict=True))
        runs = finals.loc[finals["loss"] == loss, column]
        with np.errstate(invalid="ignore"):  # the spread of runs that overflowed
            ours = {statistic: runs.agg(_STATISTICS[statistic]) for statistic in theirs}
        split, metric = column.split("_")
        factor = 1 if metric == "cel" else 100
        heading = (split.replace("train", "training"), label(metric) + " × 100" * (factor > 1))
        for source, values in (("thesis", theirs), ("ours", ours)):
            texts = {statistic: number(factor * value, 2) for statistic, value in values.items()}
            cells.setdefault(heading, {})[label(loss), source] = form.format(**texts)
    order = [(label(loss), who) for loss in finals["loss"].unique() for who in ("thesis", "ours")]
    frame = pd.DataFrame(cells).loc[order].rename_axis(["trained with", None])
    return table(frame, f"{caption} The thesis's Table {name}, and ours: {conditions(results)}.")


def show_samples(samples: pd.DataFrame, caption: str, by: str = "loss") -> Html:
    """Rows of `records.samples`, marked where they loop and where they copy the training text."""
    names = samples[by].map(label)
    rows = "".join(
        f'<tr><th>{html.escape(name)}</th><td class="sample">{marked(sample)}</td></tr>'
        for name, sample in zip(names, samples.to_dict("records"), strict=True)
    )
    copy = f'<span class="copy">{SHORTEST_COPY} or more characters of the training text</span>, '
    key = (
        'The <span class="prompt">prompt</span>, <span class="loop">a loop</span>, '
        f"{copy * ('copied' in samples)}and ∎ where the model ended the sentence."
    )
    return Html(
        '<div class="scrolls prose"><table class="dataframe">'
        f"<caption>{html.escape(caption)} {key}</caption>{rows}</table></div>"
    )


def marked(sample: dict[str, Any]) -> str:
    text, (start, stop) = sample["text"], sample.get("copied", (0, 0))
    loop = len(text) if pd.isna(sample["loop_start"]) else int(sample["loop_start"])
    spans = {
        "prompt": range(len(sample["prompt"])),
        "loop": range(loop, len(text)),
        "copy": range(start, stop if stop - start >= SHORTEST_COPY else start),
    }
    kinds = (" ".join(name for name in spans if at in spans[name]) for at in range(len(text)))
    stretches = itertools.groupby(zip(kinds, text, strict=True), key=lambda pair: pair[0])
    return "".join(
        f'<span class="{kind}">{html.escape("".join(symbol for _, symbol in stretch))}</span>'
        for kind, stretch in stretches
    ) + (" ∎" if sample["ended"] else "")
