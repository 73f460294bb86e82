"""The summaries of campaigns: one or several side by side, an estimate, and a replayed fault."""

from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

from faqonnx.report.document import Document, Fact, Table
from faqonnx.report.summaries.terms import critical_in_words, terms
from faqonnx.report.summaries.wording import notes, percent, subject

if TYPE_CHECKING:
    from faqonnx.campaign.estimate import Estimate
    from faqonnx.campaign.replay import Replay
    from faqonnx.campaign.statistics import Campaign, Campaigns, Tally

BREAKDOWN_NAMES = {"bit": "bit", "ber": "BER", "ner": "NER", "rate": "flip rate", "layer": "layer"}
_OUTCOMES = {"masked": "Masked", "sdc_safe": "SDC-safe", "sdc_critical": "SDC-critical", "nan": "Of which NaN"}


def describe_campaign(result: "Campaign") -> Document:
    return _describe([result], breakdowns_are_brief=False)


def describe_campaigns(result: "Campaigns") -> Document:
    return _describe(result.campaigns, breakdowns_are_brief=True)


def describe_estimate(result: "Estimate") -> Document:
    more = ", or more if the faults do harm" if result.is_least else ""
    time = f"about {timedelta(seconds=round(result.seconds) + 1)} on this machine{more}"
    return Document(
        "Estimate", [("Faults", f"{result.faults:,}{more}"), ("Samples", f"{result.samples:,}"), ("Time", time)]
    )


def describe_replay(result: "Replay") -> Document:
    keys = result.json_keys()
    shown = keys["fault"] | {key: keys[key] for key in (*_OUTCOMES, "as_recorded")}
    return Document("Replay", [(key, str(value)) for key, value in shown.items() if value not in (None, {})])


def _describe(campaigns: Sequence["Campaign"], *, breakdowns_are_brief: bool) -> Document:
    facts = [(f"Campaign {name}", _size(campaign)) for name, campaign in named(campaigns)]
    critical = _for_each(
        campaigns, lambda each: [("Critical if", critical_in_words(each.task, has_classes=each.has_classes))]
    )
    facts += critical
    for name, campaign in named(campaigns):
        facts += notes(f"{name}: {note}" if len(campaigns) > 1 else note for note in campaign.notes)
    tables = {
        key: _table(campaigns, key, brief=key is None or breakdowns_are_brief) for key in (None, *BREAKDOWN_NAMES)
    }
    tables = {key: table for key, table in tables.items() if len(table.rows) > 1}
    verdicts = [
        f"{name}: {campaign.total.share('sdc_critical'):.2%} of outcomes are critical"
        + (f", MRAD {campaign.total.mrad:.2f}%" if has_mrad([campaign]) else "")
        + (" (UNFINISHED)" if len(campaign.rows) < campaign.planned else "")
        for name, campaign in named(campaigns)
        if campaign.rows
    ]
    words = terms("Group", "Outcome", "Masked", "SDC", "SDC-safe")
    words["SDC-critical"] = f"The fault spoils the answer: {critical[0][1]}."
    words |= terms("NaN", *["MRAD"] * any(has_mrad([each]) for each in campaigns), "95% range")
    words |= terms(*(breakdown_label(key) for key in tables if key and key != "layer"))
    return Document(
        "Fault injection",
        facts,
        list(tables.values()),
        "; ".join(verdicts or ["No fault has met every sample yet"]) + ".",
        subject=_for_each(
            campaigns, lambda each: subject(each.model_name, each.data_name, f"{each.samples:,}", each.task)
        ),
        terms=words,
    )


def has_mrad(campaigns: Sequence["Campaign"]) -> bool:
    """Only a classifier has an accuracy to lose. For other tasks MRAD would only repeat the critical share."""
    return all(each.task == "classify" and each.total.mrad is not None for each in campaigns)


def breakdown_label(key: str) -> str:
    return BREAKDOWN_NAMES[key][0].upper() + BREAKDOWN_NAMES[key][1:]


def _for_each(campaigns: Sequence["Campaign"], facts_of: Callable[["Campaign"], list[Fact]]) -> list[Fact]:
    """Return each fact once if the campaigns share it, and otherwise with each campaign's name."""
    names, facts = [name for name, _ in named(campaigns)], []
    for alike in zip(*map(facts_of, campaigns), strict=True):
        apart = "; ".join(f"{value} ({name})" for name, (_, value) in zip(names, alike, strict=True))
        facts.append(alike[0] if len(set(alike)) == 1 else (alike[0][0], apart))
    return facts


def _size(campaign: "Campaign") -> str:
    if not campaign.has_classes:
        baseline = "the model has one score and no classes, so only NaN is critical"
    elif campaign.task != "classify":
        baseline = "judged against the fault-free outputs"
    elif campaign.accuracy is None:
        baseline = "no labels, so MRAD is against the fault-free predictions"
    else:
        baseline = f"fault-free accuracy {percent(campaign.accuracy)}"
    unfinished = f" of {campaign.planned:,} (UNFINISHED)" if len(campaign.rows) < campaign.planned else ""
    chip = f", on the chip {campaign.chip}" if campaign.chip else ""
    return f"{len(campaign.rows):,}{unfinished} faults x {campaign.samples:,} samples{chip}; {baseline}"


def _table(campaigns: Sequence["Campaign"], key: str | None, *, brief: bool) -> Table:
    heading = ["Group", *([breakdown_label(key)] if key else []), "Faults", *_OUTCOMES.values(), "Critical, 95% range"]
    heading += ["MRAD", "MRAD, 95% range"] * any(has_mrad([each]) for each in campaigns)
    rows = [[series, *([str(value)] if key else []), *_cells(tally)] for series, value, tally in parts(campaigns, key)]
    return Table(
        f"By {BREAKDOWN_NAMES[key]}" if key else "Outcomes",
        [heading, *(row[: len(heading)] for row in rows)],
        text_columns=2 if key else 1,
        brief=brief,
        after_plots=key is not None,
    )


def campaign_rows(campaigns: Sequence["Campaign"]) -> tuple[list[str], Iterator[list[Any]]]:
    """A row for each fault."""
    heading = next((list(campaign.rows[0]) for campaign in campaigns if campaign.rows), [])
    return ["campaign", *heading], (
        [name, *map(_as_number, row.items())] for name, campaign in named(campaigns) for row in campaign.rows
    )


def _as_number(cell: tuple[str, Any]) -> Any:
    return float(cell[1]) if cell[0].startswith("value_") and cell[1] is not None else cell[1]


def named(campaigns: Sequence["Campaign"]) -> list[tuple[str, "Campaign"]]:
    names = [Path(campaign.folder).resolve().name for campaign in campaigns]
    return [
        (name if names.count(name) == 1 else str(campaign.folder), campaign)
        for name, campaign in zip(names, campaigns, strict=True)
    ]


def parts(campaigns: Sequence["Campaign"], key: str | None) -> Iterator[tuple[str, Any, "Tally"]]:
    for name, campaign in named(campaigns):
        for (group, value), tally in campaign.by(key).items():
            yield f"{name}: {group}" if len(campaigns) > 1 else group, value, tally


def _cells(tally: "Tally") -> list[str]:
    critical = "{:.2%} to {:.2%}".format(*tally.intervals["sdc_critical"])
    mrad = (
        ["", ""]
        if tally.mrad_interval is None
        else [f"{tally.mrad:.2f}%", "{:.2f}% to {:.2f}%".format(*tally.mrad_interval)]
    )
    return [f"{tally.faults:,}", *(percent(tally.share(outcome)) for outcome in _OUTCOMES), critical, *mrad]
