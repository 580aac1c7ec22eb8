"""Standing in for the `flash_attn` package, in code that imports it by that name."""

import sys
from collections.abc import Iterator
from importlib import import_module
from importlib.metadata import Distribution, DistributionFinder
from os import PathLike
from pathlib import Path
from typing import Any

VERSION = "2.8.3"
"""The release of FlashAttention-2 whose interface this follows."""

_MODULES = ("", ".flash_attn_interface", ".bert_padding", ".layers", ".layers.rotary")


def install() -> None:
    """Makes `import flash_attn` give `regard.flash_attn`. Call it before importing the code that does so."""
    modules = {f"flash_attn{name}": import_module(f"regard.flash_attn{name}") for name in _MODULES}
    present = sys.modules.get("flash_attn")
    if present is modules["flash_attn"]:
        return
    if present is not None:
        raise ImportError(f"{present!r} is already imported; call install() before anything imports it")
    sys.modules.update(modules)
    sys.meta_path.insert(0, _Metadata())


class _Metadata(Distribution, DistributionFinder):
    """Libraries look for the distribution and its version before they import the package."""

    def find_spec(self, *arguments: Any) -> None:
        return None

    def find_distributions(self, context: DistributionFinder.Context | None = None) -> Iterator[Distribution]:
        if context is None or context.name in (None, "flash_attn", "flash-attn"):
            yield self

    def read_text(self, filename: str) -> str | None:
        return {"METADATA": f"Name: flash_attn\nVersion: {VERSION}\n", "top_level.txt": "flash_attn\n"}.get(
            filename
        )

    def locate_file(self, path: str | PathLike[str]) -> Path:
        return Path(__file__).parents[1] / path
