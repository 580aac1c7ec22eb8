"""Fused attention for CPUs and GPUs.

Importing this package imports no framework. The bindings are its submodules, such as `regard.torch`.
"""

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
