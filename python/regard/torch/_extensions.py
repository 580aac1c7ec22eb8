"""Registers the operators with the FLOP counter, DTensor and the ONNX exporter.

Those modules are slow to import, so each registration waits until the program imports the module itself.
"""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

from regard.torch._private import ONNX_DECOMPOSITIONS

_REGISTRATIONS = {
    "torch.utils.flop_counter": "regard.torch._flops",
    "torch.distributed.tensor": "regard.torch._dtensor",
    ONNX_DECOMPOSITIONS: "regard.torch._onnx",
}


class _Finder:
    """An import hook that runs a module's registration right after the module is imported."""

    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target) if name in _REGISTRATIONS else None
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def exec_module(module: ModuleType) -> None:
            execute(module)
            import_module(_REGISTRATIONS[name])

        spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec


sys.meta_path.insert(0, _Finder)
for _name in _REGISTRATIONS.keys() & sys.modules.keys():
    import_module(_REGISTRATIONS[_name])
