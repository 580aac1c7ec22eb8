"""Lets SGLang's wheel for CUDA run with no GPU, as a plug-in that each of its processes loads."""

import sys
from types import SimpleNamespace


def register():
    # On a device that it does not know, SGLang imports this kernel. It then uses PyTorch instead.
    sys.modules.setdefault("vllm._custom_ops", SimpleNamespace(rotary_embedding=None))

    from sglang.kernels.ops.speculative import cache_locs, spec_tree

    cache_locs._is_xpu = spec_tree._is_xpu = (
        True  # so that Triton places, builds and verifies trees of drafts
    )
