"""The plots: Regard beside its fastest peer, or beside the hardware's limit."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from statistics import geometric_mean
from typing import Any, NamedTuple

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from bench.records import ROOT, Peer, Race, Results
from bench.render.tables import GPU_GROUPS, GROUPS, PHASES, shares_of_limits

FOLDER = ROOT / "docs/plots"
REGARD_COLOUR, LOSS_COLOUR = "#1f5fbf", "#c0182a"
PEER_COLOURS = {
    "cudnn": "#76b041",
    "cudnn-api": "#3f7d20",
    "flash2": "#c9b458",
    "flash3": "#f0923b",
    "efficient": "#62b6b7",
    "flex": "#b48ccf",
    "torch": "#f0923b",
}
# Text stays text, and ids do not change between runs.
STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "regard",
    "font.size": 9,
    "hatch.linewidth": 0.6,
}


class Plot(NamedTuple):
    name: str
    subject: str
    device: str
    groups: tuple[str, ...]
    drawer: Callable[["Plot", Results], Figure]

    @property
    def path(self) -> Path:
        return FOLDER / f"{self.name}.svg"

    def has_data(self, results: Results) -> bool:
        """A workload that no peer ran has no bar."""
        cases = (case for group in self.groups for case in results.group(group).items())
        return any("passes" not in case or results.races(name) for name, case in cases)

    def draw(self, results: Results) -> Figure:
        return self.drawer(self, results)


def look_of(peer: Peer) -> dict[str, Any]:
    hatch = "////" if peer.recorded else None
    return {"facecolor": PEER_COLOURS[peer.name], "hatch": hatch, "edgecolor": "white", "linewidth": 0}


def draw_bars(axes: Axes, races: Sequence[Race], workloads: Sequence[str], unit: float) -> None:
    for race in races:
        row, peer = workloads.index(race.workload), race.fastest_peer
        ours, theirs = (race.work / seconds / unit for seconds in (race.seconds, peer.seconds))
        axes.barh(row - 0.2, ours, 0.4, color=REGARD_COLOUR)
        axes.barh(row + 0.2, theirs, 0.4, **look_of(peer))
        colour = LOSS_COLOUR if round(race.ratio, 2) < 1 else "black"
        position = (max(ours, theirs), row)
        axes.annotate(
            f"{race.ratio:.2f}", position, (4, 0), textcoords="offset points", va="center", c=colour
        )
    axes.margins(x=0.12)
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(left=False)


def draw_groups(plot: Plot, results: Results) -> Figure:
    """A bar for each group's geometric mean, and a dot for each of its workloads."""
    groups = [group for group in plot.groups if results.group_races(group, phase="forward")]
    figure = Figure(figsize=(9, 0.9 + 0.26 * len(groups)), layout="constrained")
    figure.suptitle(f"{plot.subject}: {results.hardware}. Left of the line, Regard loses")
    panels = figure.subplots(1, 2, sharex=True, sharey=True)
    for axes, phase in zip(panels, PHASES, strict=True):
        for row, group in enumerate(groups):
            if not (ratios := [race.ratio for race in results.group_races(group, phase=phase)]):
                continue
            axes.barh(row, geometric_mean(ratios), 0.6, color=REGARD_COLOUR)
            axes.plot(ratios, [row] * len(ratios), ".", color=PEER_COLOURS["torch"], markersize=4)
            axes.text(0.03, row, f"{geometric_mean(ratios):.2f}", va="center", color="white")
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set_xlabel(phase)
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_yticks(range(len(groups)), [GROUPS[group].replace("`", "") for group in groups])
    panels[0].set_ylim(len(groups) - 0.4, -0.6)
    return figure


def draw_races(plot: Plot, results: Results) -> Figure:
    """Two bars for each workload and pass: Regard's speed, and its fastest peer's."""
    unit, unit_name = (1e12, "TFLOP/s") if plot.device == "gpu" else (1e9, "GFLOP/s")
    races = {phase: found for phase in PHASES if (found := results.group_races(*plot.groups, phase=phase))}
    workloads = [race.workload for race in races["forward"]]
    figure = Figure(figsize=(9, 1.4 + 0.24 * len(workloads)), layout="constrained")
    figure.suptitle(f"{plot.subject}: {results.hardware}\nNumbers are Regard's speed over its fastest peer's")
    panels = figure.subplots(1, len(races), sharex=True, sharey=True, squeeze=False)[0]
    for axes, phase in zip(panels, races, strict=True):
        draw_bars(axes, races[phase], workloads, unit)
        axes.set_xlabel(f"{phase}, {unit_name}")
    panels[0].set_yticks(range(len(workloads)), workloads)
    panels[0].set_ylim(len(workloads) - 0.4, -0.6)
    peers = {str(race.fastest_peer): race.fastest_peer for phase in races for race in races[phase]}
    legend = [Patch(color=REGARD_COLOUR, label="Regard")]
    legend += [Patch(label=name, **look_of(peers[name])) for name in sorted(peers)]
    figure.legend(handles=legend, loc="outside lower center", ncols=4, frameon=False)
    return figure


def draw_figures(plot: Plot, results: Results, figures: Mapping[str, float], meaning: str) -> Figure:
    """One bar for each case, and a line at 1."""
    figure = Figure(figsize=(9, 1.1 + 0.24 * len(figures)), layout="constrained")
    figure.suptitle(f"{plot.subject}: {results.hardware}")
    axes = figure.subplots()
    bars = axes.barh(list(figures), list(figures.values()), 0.6, color=REGARD_COLOUR)
    axes.bar_label(bars, fmt="{:.2f}", label_type="center", color="white")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xlabel(meaning)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    return figure


def draw_serving(plot: Plot, results: Results) -> Figure:
    shares = {name: layers["first"] for name, layers in shares_of_limits(results).items()}
    return draw_figures(plot, results, shares, "share of the hardware's limit")


def draw_derivatives(plot: Plot, results: Results) -> Figure:
    cases = results.group("derivative").items()
    ratios = {name: case["seconds"]["unfused"] / case["seconds"]["regard"] for name, case in cases}
    return draw_figures(plot, results, ratios, "speed over PyTorch's unfused attention")


def draw_host_time(plot: Plot, results: Results) -> Figure:
    ratios = {
        f"{name}, {call}": case["torch"] / seconds
        for name, case in results.group("host").items()
        for call, seconds in case.items()
        if call != "torch"
    }
    return draw_figures(plot, results, ratios, "speed over PyTorch's. Left of the line, Regard loses")


PLOTS = {
    plot.name: plot
    for plot in (
        Plot("gpu-summary", "Regard's speed over the fastest peer's", "gpu", GPU_GROUPS, draw_groups),
        Plot("gpu-dense", "Plain and causal attention", "gpu", ("dense",), draw_races),
        Plot("gpu-options", "Model shapes and options", "gpu", ("model", "repeatable", "option"), draw_races),
        Plot("gpu-eight-bit", "8-bit products", "gpu", ("fp8", "quantized"), draw_races),
        Plot("gpu-patterns", "FlexAttention's patterns", "gpu", ("mask", "score"), draw_races),
        Plot("serving", "One step of an engine", "serving", ("step",), draw_serving),
        Plot("derivatives", "Higher derivatives", "serving", ("derivative",), draw_derivatives),
        Plot("host-time", "Small eager calls", "serving", ("host",), draw_host_time),
        Plot("cpu", "On a CPU", "cpu", ("float32", "bfloat16", "option"), draw_races),
    )
}


def draw_all(folder: Path) -> Iterator[Path]:
    FOLDER.mkdir(exist_ok=True)
    for plot in PLOTS.values():
        results = Results.load(folder / f"{plot.device}.json")
        if plot.has_data(results):
            with mpl.rc_context(STYLE):
                plot.draw(results).savefig(plot.path, metadata={"Date": None, "Creator": None})
            yield plot.path
