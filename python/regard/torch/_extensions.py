"""Tells PyTorch's other parts about the operators. Those that are slow to import hear of them later."""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

from regard.torch._private import ONNX_DECOMPOSITIONS

_FOLLOWERS = {
    "torch.utils.flop_counter": "regard.torch._flops",
    "torch.distributed.tensor": "regard.torch._dtensor",
    ONNX_DECOMPOSITIONS: "regard.torch._onnx",
}


class _Finder:
    """Finds those modules as usual, and imports each one's follower after it."""

    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target) if name in _FOLLOWERS else None
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def exec_module(module: ModuleType) -> None:
            execute(module)
            import_module(_FOLLOWERS[name])

        spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec


sys.meta_path.insert(0, _Finder)
for _name in _FOLLOWERS.keys() & sys.modules.keys():
    import_module(_FOLLOWERS[_name])
