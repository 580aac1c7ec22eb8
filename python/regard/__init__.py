"""Fused attention for CPUs and GPUs.

Importing this package imports no framework. The bindings are its submodules, such as `regard.torch`, which
are imported when first used.
"""

import importlib

from regard._abi import Unsupported, library
from regard._arrays import Gradients, Outputs, backward, forward
from regard._reports import Backend, Explanation, Verdict, backends

__all__ = [
    "Backend",
    "Explanation",
    "Gradients",
    "Outputs",
    "Unsupported",
    "Verdict",
    "backends",
    "backward",
    "forward",
]
__version__: str = library.regard_version().decode()
del library


def __getattr__(name: str) -> object:
    if name in ("distributed", "flash_attn", "flax", "jax", "torch", "transformers"):
        return importlib.import_module(f"regard.{name}")
    raise AttributeError(f"module 'regard' has no attribute {name!r}")
