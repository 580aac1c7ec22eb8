"""Lets SGLang's wheel for CUDA run with no GPU, as a plug-in that each of its processes loads."""

import sys
from types import SimpleNamespace


def register():
    # On a device that it does not know, SGLang imports this kernel. It then uses PyTorch instead.
    sys.modules.setdefault("vllm._custom_ops", SimpleNamespace(rotary_embedding=None))

    from sglang.kernels.ops.speculative import cache_locs, spec_tree
    from sglang.srt.layers.rotary_embedding import factory

    # Triton then places, builds and verifies trees of drafts.
    cache_locs._is_xpu = spec_tree._is_xpu = True
    # DeepSeek's rotary embedding for the CPU takes only YaRN. The last argument is the device.
    factory.get_rope_cpu = lambda *arguments: factory.get_rope(*arguments[:-1])
