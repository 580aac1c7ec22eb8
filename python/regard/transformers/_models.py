"""What a model's code can work with. A mask is made from its configuration alone, so this goes by files."""

import sys
from functools import cache
from types import ModuleType

import torch

_FUSED_SUPPORT = ("_supports_sdpa", "_supports_flash_attn", "_supports_flex_attn")


def knows_only_eager(config: object) -> bool:
    """Such a model may add its mask to scores or route tokens by it, and its `is_causal` means nothing.

    Raises for a model whose attention is all its own code, which would never call Regard.
    """
    return bool(_judge_file(type(config).__module__, type(config).__name__))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _judge_file(config_module: str, config_name: str) -> bool:
    """Takes strings, which the compiler can treat as constants, and keeps it away from the cache."""
    package, _, model = config_module.partition(".configuration_")
    module = sys.modules.get(f"{package}.modeling_{model}")
    return module is not None and _judge_module(module, config_name)


@cache
def _judge_module(module: ModuleType, config_name: str) -> bool:
    names = vars(module)
    if "ALL_ATTENTION_FUNCTIONS" not in names and any(name.endswith("Attention") for name in names):
        raise ValueError(
            f'attn_implementation="regard" needs a model that uses AttentionInterface, and that of '
            f"{config_name} does not; try regard.torch.patch()"
        )
    return not any(
        getattr(value, flag, False)
        for value in names.values()
        if isinstance(value, type)
        for flag in _FUSED_SUPPORT
    )
