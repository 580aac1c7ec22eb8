"""Fills the blocks of the README and the docs that lie between `<!-- bench: NAME -->` and `<!-- end -->`."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from bench.records import ROOT, Results
from bench.render import tables
from bench.render.plots import PLOTS
from bench.render.tables import paragraphs

PAGES = tuple(
    ROOT / page for page in ("README.md", "docs/performance.md", "docs/eight-bit.md", "docs/short.md")
)
BLOCK = re.compile(r"^<!-- bench: (.+?) -->\n.*?^<!-- end -->$", re.MULTILINE | re.DOTALL)


def blocks(folder: Path, page: Path) -> dict[str, str]:
    gpu, serving, cpu = (Results.load(folder / f"{device}.json") for device in ("gpu", "serving", "cpu"))

    def image(name: str, results: Results) -> str:
        plot = PLOTS[name]
        return (
            f"![{plot.subject}]({os.path.relpath(plot.path, page.parent)})" if plot.has_data(results) else ""
        )

    gpu_summary = tables.summary(gpu, tables.GPU_GROUPS)
    cpu_summary = tables.summary(cpu, ("float32", "bfloat16", "option", "decode", "avx2"))
    on_tile = ("tile", "tile-between")
    return {
        "picture": image("gpu-summary", gpu),
        "gpu summary": paragraphs(tables.machine(gpu), gpu_summary),
        "dense": paragraphs(image("gpu-dense", gpu), tables.races(gpu, ["dense"], 1e12)),
        "models": tables.races(gpu, ["model", "repeatable"], 1e12),
        "options": paragraphs(image("gpu-options", gpu), tables.races(gpu, ["option", "tiny"], 1e12)),
        "between": paragraphs(tables.summary(gpu, ["between"]), tables.races(gpu, ["between"], 1e12)),
        "8 bits": paragraphs(
            image("gpu-eight-bit", gpu), tables.races(gpu, ["fp8", "quantized"], 1e12, ["forward"])
        ),
        "patterns": paragraphs(image("gpu-patterns", gpu), tables.races(gpu, ["mask", "score"], 1e12)),
        "8-bit errors": paragraphs(tables.machine(gpu), tables.eight_bit_errors(gpu)),
        "max logit": tables.max_logit(gpu),
        "compiling": paragraphs(tables.machine(serving), tables.compiling(serving)),
        "short": paragraphs(tables.machine(gpu), tables.races(gpu, ["short"], 1e12)),
        "decode": tables.races(gpu, ["decode"], 1e9, ["forward"]),
        "serving": paragraphs(tables.machine(serving), image("serving", serving), tables.serving(serving)),
        "tile": paragraphs(tables.summary(gpu, on_tile), tables.races(gpu, on_tile, 1e12)),
        "derivatives": paragraphs(
            tables.machine(serving), image("derivatives", serving), tables.derivatives(serving)
        ),
        "host time": paragraphs(
            tables.machine(serving), image("host-time", serving), tables.host_time(serving)
        ),
        "whole models": tables.whole_models(serving),
        "memory": tables.memory(gpu, cpu),
        "ring": tables.ring(gpu),
        "cpu summary": paragraphs(tables.machine(cpu), cpu_summary),
        "cpu": paragraphs(
            image("cpu", cpu), tables.races(cpu, ["float32", "bfloat16", "option", "avx2"], 1e9)
        ),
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
