"""Fused attention for CPUs and GPUs.

Importing this package imports no framework. The bindings are its submodules, such as `regard.torch`, which
are imported when first used.
"""

import importlib
from pathlib import Path

from regard._arrays import Gradients, Outputs, backward, forward
from regard._native import Unsupported, raise_pending_error
from regard._native import version as __version__
from regard._reports import Backend, Explanation, Verdict, backends

__all__ = [
    "Backend",
    "Explanation",
    "Gradients",
    "Outputs",
    "Unsupported",
    "Verdict",
    "__version__",
    "backends",
    "backward",
    "forward",
    "prefix",
    "raise_pending_error",
]


def prefix() -> str:
    """Where the C library is installed: its headers are in `include`, and CMake finds it from here."""
    return str(Path(__file__).parent)


def __getattr__(name: str) -> object:
    if name in (
        "distributed",
        "flash_attn",
        "flash_attn_interface",
        "flax",
        "flex_attention",
        "jax",
        "sglang",
        "torch",
        "transformer_engine",
        "transformers",
        "vllm",
        "xformers",
    ):
        return importlib.import_module(f"regard.{name}")
    raise AttributeError(f"module 'regard' has no attribute {name!r}")
