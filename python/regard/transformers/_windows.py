"""One call for all the windows of a vision or audio layer, as in Qwen2.5-VL.

Such a layer passes its windows' offsets only if `is_flash_attention_requested`, and otherwise calls attention
once for each window. The rest of the model's file uses the same function to decide on masks, so the name is
replaced in the code of the layer's `forward` and not in the file's globals.
"""

import inspect

from torch import nn
from transformers import PreTrainedConfig
from transformers.utils.generic import is_flash_attention_requested

from regard.transformers._models import NAME, globals_of

_THEIRS, _OURS = "is_flash_attention_requested", "_is_flash_attention_or_regard_requested"


def pack_windows(model_class: type) -> None:
    """Patches each such layer that the file of `model_class` has defined so far."""
    if not model_class.__module__.startswith("transformers.models."):
        return
    for layer in globals_of(model_class).values():
        if not (isinstance(layer, type) and issubclass(layer, nn.Module)):
            continue
        forward = inspect.unwrap(layer.forward)
        code = getattr(forward, "__code__", None)
        if code and "cu_seqlens" in code.co_varnames[: code.co_argcount] and _THEIRS in code.co_names:
            forward.__globals__[_OURS] = _takes_offsets
            names = tuple(_OURS if name == _THEIRS else name for name in code.co_names)
            forward.__code__ = code.replace(co_names=names)


def _takes_offsets(config: PreTrainedConfig) -> bool:
    return config._attn_implementation == NAME or is_flash_attention_requested(config)
