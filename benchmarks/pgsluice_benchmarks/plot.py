"""A report as a picture: the burst's trace, the sweep's curve, or each figure against its baseline."""

from collections.abc import Sequence
from pathlib import Path
from textwrap import fill

from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure as Picture
from matplotlib.ticker import MaxNLocator

from pgsluice_benchmarks.errors import BadInput
from pgsluice_benchmarks.figures import Figure
from pgsluice_benchmarks.report import Report, Sample, number
from pgsluice_benchmarks.sweep.knee import Step

# Told apart with any common form of colour blindness.
BLUE, ORANGE = "#0072b2", "#d55e00"
WIDTH_INCHES = 9


def check_format(path: Path) -> None:
    if path.suffix.lower().removeprefix(".") not in FigureCanvasBase.get_supported_filetypes():
        raise BadInput(f"cannot draw {path.name!r}: end the name in .png, .svg or .pdf")


def draw(report: Report, path: Path) -> None:
    picture = Picture(figsize=(WIDTH_INCHES, 4), layout="constrained")
    ratios = [figure for figure in report.figures if figure.ratio]
    if report.sweep:
        _sweep(picture, report.sweep, report.knee)
    elif report.trace:
        _trace(picture, report.trace)
    elif ratios:
        _ratios(picture, ratios)
    else:
        raise BadInput("nothing to plot: run a workload that has a baseline, or the burst")
    picture.supxlabel(fill(str(report.hardware), 150), fontsize="x-small", color="dimgray")
    picture.savefig(path, dpi=120)


def _trace(picture: Picture, samples: Sequence[Sample]) -> None:
    seconds = [sample.seconds for sample in samples]
    depth = picture.add_subplot(title="Workers follow the queue", xlabel="Seconds after the burst")
    depth.fill_between(seconds, [sample.depth for sample in samples], step="post", color=BLUE, alpha=0.3)
    depth.set_ylabel("Depth, in rows", color=BLUE)
    depth.set_ylim(bottom=0)
    depth.yaxis.set_major_formatter("{x:,.0f}")
    workers = depth.twinx()
    workers.step(seconds, [sample.workers for sample in samples], where="post", color=ORANGE, linewidth=2)
    workers.set_ylabel("Workers", color=ORANGE)
    workers.set_ylim(bottom=0)
    workers.yaxis.set_major_locator(MaxNLocator(integer=True))


def _sweep(picture: Picture, steps: Sequence[Step], knee: int | None) -> None:
    sizes = [step.workers for step in steps]
    axes = picture.add_subplot(title="Worker sweep", xlabel="Workers", ylabel="Updates a second")
    axes.plot(sizes, [step.rate for step in steps], "o-", color=BLUE, label="Total")
    axes.plot(sizes, [step.rate_per_worker for step in steps], "o--", color="gray", label="Per worker")
    if knee:
        axes.axvline(knee, color=ORANGE, label="Knee")
    axes.set_xscale("log", base=2)
    axes.set_xticks(sizes, map(str, sizes))
    axes.set_ylim(bottom=0)
    axes.yaxis.set_major_formatter("{x:,.0f}")
    axes.legend()


def _ratios(picture: Picture, figures: Sequence[Figure]) -> None:
    picture.set_figheight(1.5 + 0.45 * len(figures))
    axes = picture.add_subplot(xlabel="Times the baseline. A black tick marks the target.", xscale="log")
    for row, figure in enumerate(figures):
        assert figure.ratio and figure.baseline
        color = ORANGE if figure.met is False else BLUE
        axes.barh(row, figure.ratio - 1, left=1, height=0.5, color=color)
        axes.annotate(number(figure.ratio), (1.01, row), xycoords=axes.get_yaxis_transform(), va="center")
        if figure.target:
            axes.plot(figure.target.limit, row, "k|", markersize=20)
    labels = [f"{figure.work}\nagainst {figure.baseline.name}" for figure in figures if figure.baseline]
    axes.set_yticks(range(len(figures)), labels, fontsize="small")
    axes.axvline(1, color="gray", linewidth=1)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter("")
    axes.invert_yaxis()
