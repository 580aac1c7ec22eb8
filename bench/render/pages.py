"""Fills the blocks of the README and the docs that lie between `<!-- bench: NAME -->` and `<!-- end -->`."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from bench.records import ROOT, Results
from bench.render import tables
from bench.render.plots import PLOTS
from bench.render.tables import paragraphs

PAGES = (ROOT / "README.md", ROOT / "docs/performance.md")
BLOCK = re.compile(r"^<!-- bench: (.+?) -->\n.*?^<!-- end -->$", re.MULTILINE | re.DOTALL)


def blocks(folder: Path, page: Path) -> dict[str, str]:
    gpu, serving, cpu = (Results.load(folder / f"{device}.json") for device in ("gpu", "serving", "cpu"))

    def images(device: str, results: Results) -> list[str]:
        plots = (plot for plot in PLOTS if plot.device == device and plot.has_data(results))
        return [f"![{plot.subject}]({os.path.relpath(plot.path, page.parent)})" for plot in plots]

    gpu_summary = tables.summary(gpu, ("dense", "model", "repeatable", "option", "decode"))
    cpu_summary = tables.summary(cpu, ("float32", "bfloat16", "option", "decode"))
    return {
        "gpu headline": paragraphs(tables.machine(gpu), gpu_summary, *images("gpu", gpu)),
        "cpu headline": paragraphs(tables.machine(cpu), cpu_summary, *images("cpu", cpu)),
        "gpu summary": paragraphs(tables.machine(gpu), gpu_summary),
        "dense": tables.races(gpu, ["dense"], 1e12),
        "models": tables.races(gpu, ["model", "repeatable"], 1e12),
        "options": tables.races(gpu, ["option"], 1e12),
        "decode": tables.races(gpu, ["decode"], 1e9, ["forward"]),
        "serving": paragraphs(tables.machine(serving), tables.serving(serving)),
        "tile": paragraphs(tables.summary(gpu, ["tile"]), tables.races(gpu, ["tile"], 1e12)),
        "derivatives": paragraphs(tables.machine(serving), tables.derivatives(serving)),
        "host time": paragraphs(tables.machine(serving), tables.host_time(serving)),
        "memory": tables.memory(gpu, cpu),
        "ring": tables.ring(gpu),
        "cpu summary": paragraphs(tables.machine(cpu), cpu_summary),
        "cpu": tables.races(cpu, ["float32", "bfloat16", "option"], 1e9),
        "cpu decode": tables.races(cpu, ["decode"], 1e9, ["forward"]),
        "cpu limits": tables.cpu_limits(cpu),
    }


def rewritten(page: Path, folder: Path) -> str:
    """The page's text, with the results in `folder`."""
    texts = blocks(folder, page)

    def fill(block: re.Match[str]) -> str:
        return f"<!-- bench: {block[1]} -->\n\n{texts[block[1]] or 'Not measured.'}\n\n<!-- end -->"

    return BLOCK.sub(fill, page.read_text())


def rewrite_all(folder: Path) -> Iterator[Path]:
    for page in PAGES:
        page.write_text(rewritten(page, folder))
        yield page
