"""Runs the Python in the README and the docs. A page's blocks run in order, as one program.

A block marked `py`, and not `python`, changes other libraries for good, so it runs in a process of its own.
"""

import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
BLOCK = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)
PAGES = [
    page
    for page in (*ROOT.glob("README.md"), *sorted(ROOT.glob("docs/*.md")))
    if BLOCK.search(page.read_text())
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_snippets_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, namespace = page.read_text(), {"__name__": "__main__"}
    for block in BLOCK.finditer(text):
        lines_before = "\n" * text.count("\n", 0, block.start(1))  # so that a traceback names the page's line
        exec(compile(lines_before + block[1], page, "exec"), namespace)


def run_apart(page, start, check):
    block = re.search(
        rf"^```py\n({start}.*?)^```$", (ROOT / "docs" / page).read_text(), re.MULTILINE | re.DOTALL
    )
    subprocess.run(
        [sys.executable, "-c", block[1] + textwrap.dedent(check)], check=True, cwd=Path(__file__).parent
    )


def test_the_snippet_that_installs_flash_attn():
    run_apart("migrating.md", "import regard.flash_attn", "assert pad_input.__module__.startswith('regard.')")


def test_the_snippet_for_models_that_keep_flex_attention():
    """PyTorch's own has no backward on a CPU."""
    check = """
        import models, torch
        model = models.small("llama")
        tokens, results = models.tokens(model, 2, 40), []
        for implementation in ("flex_attention", "eager"):
            model.set_attn_implementation(implementation)
            results.append(torch.autograd.grad(model(tokens, labels=tokens).loss, list(model.parameters())))
        torch.testing.assert_close(*results)
    """
    run_apart("flex-attention.md", "import transformers", check)
