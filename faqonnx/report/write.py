"""A result as an HTML page, or as pictures."""

from collections.abc import Mapping
from pathlib import Path

from matplotlib.figure import Figure as Plot

from faqonnx.base.errors import InputError
from faqonnx.base.files import PathLike, check_output, written_whole
from faqonnx.base.options import public
from faqonnx.base.results import Result
from faqonnx.base.tables import write_csv
from faqonnx.campaign.statistics import Campaign, Campaigns
from faqonnx.chip.faultmap import FaultMap
from faqonnx.conversion.result import Conversion
from faqonnx.release.evaluate import Evaluation
from faqonnx.release.fleet import Fleet
from faqonnx.release.gate import Verdict
from faqonnx.release.inspect import Inspection
from faqonnx.release.sweep import Sweep
from faqonnx.report.origin import date
from faqonnx.report.page import page
from faqonnx.report.plots.boxes import boxes_plot
from faqonnx.report.plots.campaign import campaign_plots
from faqonnx.report.plots.chip import faultmap_plot
from faqonnx.report.plots.figures import limits_plot, scores_plot
from faqonnx.report.plots.fleet import fleet_plots
from faqonnx.report.plots.frame import FORMATS, add_caption, save_plot
from faqonnx.report.plots.layers import conversion_plot, inspection_plot, unreadable_plot
from faqonnx.report.plots.sweep import sweep_plot
from faqonnx.report.summaries import describe
from faqonnx.report.summaries.campaign import campaign_rows


@public()
def write_report(result: Result, path: PathLike) -> None:
    """Write a page, for a name that ends in .html. For .png or .svg, write the first plot, and the others as NAME-PLOT."""
    path, result = Path(path), Campaigns([result]) if isinstance(result, Campaign) else result
    if isinstance(result, Campaigns) and path.suffix.lower() == ".csv":
        write_csv(path, *campaign_rows(result.campaigns))
        return
    if path.suffix.lower() not in (".html", ".htm", *FORMATS):
        raise InputError(f"Cannot tell what kind of report {path} is to be. End its name in .html, .png or .svg.")
    check_output(path, force=True)  # an earlier report is replaced; the suffix keeps models and maps safe
    plots = {name: plot for name, plot in _plots(result).items() if plot}
    if path.suffix.lower() in FORMATS:
        _write_pictures(result, plots, path)
    else:
        with written_whole(path) as file:
            file.write(page(describe(result), plots).encode())


def _write_pictures(result: Result, plots: dict[str, Plot], path: Path) -> None:
    if not plots:
        raise InputError(f"This result has nothing to plot, so {path} is not written. End the name in .html.")
    document, is_gate = describe(result), isinstance(result, Verdict)
    # A gate that is stopped cannot withdraw an earlier run's pictures, so none of them may claim a pass.
    verdict = "" if is_gate and document.good else document.verdict or document.headline
    about = "; ".join(f"{name}: {value}" for name, value in (*document.subject, ("Date", date())) if value)
    for place, (name, plot) in enumerate(plots.items()):
        add_caption(plot, [verdict, about])
        if not place:
            save_plot(plot, path, force=True)
        if place or (is_gate and name == "faultmap"):  # NAME-faultmap is there whatever the verdict
            save_plot(plot, path.with_stem(f"{path.stem}-{name}"), force=True)


def _plots(result: Result) -> Mapping[str, Plot | None]:
    """Return the result's plots by name, the main one first. One with nothing to show is None."""
    match result:
        case Conversion():
            return {"layers": conversion_plot(result), "faultmap": faultmap_plot(result.faultmap)}
        case Evaluation():
            return {
                "figures": scores_plot(result.scores),
                "boxes": boxes_plot(result.scores, on_chip=bool(result.chip)),
            }
        case Verdict():
            return {
                "limits": limits_plot(result.scores, result.limits),
                "boxes": boxes_plot(result.scores),
                "layers": unreadable_plot(result),
                "faultmap": faultmap_plot(result.chip.faultmap),
            }
        case Campaigns(campaigns=campaigns):
            return campaign_plots(campaigns)
        case Sweep():
            return {"sweep": sweep_plot(result)}
        case Fleet():
            return fleet_plots(result)
        case Inspection():
            return {"layers": inspection_plot(result)}
        case FaultMap():
            return {"faultmap": faultmap_plot(result)}
    raise InputError(
        f"There is no report for a {type(result).__name__}. Give a fault map, or the result of convert, evaluate, gate,"
        " sweep, fleet, inspect or a campaign."
    )
