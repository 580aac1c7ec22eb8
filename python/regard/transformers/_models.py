"""Inspects a model's code and configuration, to find what Regard can do for it."""

import inspect
import sys
from functools import partial, wraps
from typing import Any, NoReturn

import torch
from torch import nn
from transformers import AttentionInterface, PreTrainedConfig, PreTrainedModel

NAME = "regard"

_PLAIN_LAYERS = ("full_attention", "sliding_attention", "chunked_attention", "moe")


def uses_regard(config: PreTrainedConfig) -> bool:
    """Whether the configuration, or that of any sub-model, selects Regard."""
    parts = [getattr(config, name, None) for name in config.sub_configs]
    return config._attn_implementation == NAME or any(
        part is not None and uses_regard(part) for part in parts
    )


def check_models() -> None:
    """Makes a model that would never call Regard raise as it is built. transformers does not check that."""
    base: Any = PreTrainedModel
    init, post_init = base.__init__, base.post_init

    @wraps(init)
    def init_and_check(model: PreTrainedModel, *arguments: Any, **keywords: Any) -> None:
        init(model, *arguments, **keywords)
        for cls in type(model).__mro__:
            for name, value in globals_of(cls).items():
                if name.endswith("_ATTENTION_CLASSES") and isinstance(value, dict):
                    value.setdefault(NAME, partial(_refuse_own_classes, name))

    @wraps(post_init)
    def check_and_post_init(model: PreTrainedModel) -> None:
        if model.config._attn_implementation == NAME and not _calls_interface(model) and not _is_part(model):
            raise ValueError(
                f'attn_implementation="regard" would never run: no layer of {type(model).__name__} calls '
                "transformers' AttentionInterface. Load this model without it"
            )
        post_init(model)

    base.__init__, base.post_init = init_and_check, check_and_post_init


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def knows_only_eager(file: str) -> bool:
    """Whether the models in this module support only eager attention.

    Eager attention never reads a layer's `is_causal`, so in those models the flag may be wrong.
    """
    values = vars(sys.modules[file]).values() if file.startswith("transformers.models.") else ()
    models = [value for value in values if isinstance(value, type) and issubclass(value, PreTrainedModel)]
    return bool(models) and not any(model._supports_sdpa or model._supports_flash_attn for model in models)


def unmaskable_layers(config: PreTrainedConfig) -> str | None:
    """The name of a kind of layer that mixes tokens outside attention, as a recurrent one does, or None."""
    config = config.get_text_config()
    for kind in getattr(config, "layer_types", None) or ():
        if kind not in _PLAIN_LAYERS:
            return str(kind)
    return "trigram" if getattr(config, "trigram_input", False) else None


def has_convolutions(model: PreTrainedModel, config: PreTrainedConfig) -> bool:
    """Whether the sub-model that `config` describes convolves over tokens. An audio tower does not count."""
    own = [part for part in model.modules() if type(getattr(part, "config", None)) is type(config)]
    layers = own[:1]
    while layers:
        layer = layers.pop()
        if isinstance(layer, nn.Conv1d) and layer.kernel_size[0] > 1:
            return True
        if not isinstance(layer, PreTrainedModel) or type(layer.config) is type(config):
            layers += list(layer.children())
    return False


def has_relative_positions(config: PreTrainedConfig) -> bool:
    """Whether only distances between positions matter, so that a document may start at any position."""
    return any(getattr(config, name, None) for name in ("rope_parameters", "relative_attention_num_buckets"))


def has_dynamic_frequencies(config: PreTrainedConfig) -> bool:
    """Whether the rotary frequencies depend on the largest position in a pass."""
    rope = getattr(config, "rope_parameters", None) or {}
    kinds = [part.get("rope_type", "") for part in (rope, *rope.values()) if isinstance(part, dict)]
    return any("dynamic" in kind or kind == "longrope" for kind in kinds)


def is_scaled_by_place(config: PreTrainedConfig, length: int = sys.maxsize) -> bool:
    """In a long row, Llama 4 scales queries by their index and not by their `position_ids`."""
    return bool(getattr(config, "attn_temperature_tuning", False) and length >= config.floor_scale)


def globals_of(cls: type) -> dict[str, Any]:
    """A copy of the globals of the module that defines `cls`."""
    return dict(getattr(sys.modules.get(cls.__module__), "__dict__", {}))


def _calls_interface(model: PreTrainedModel) -> bool:
    layers = {type(layer) for layer in model.modules() if not isinstance(layer, PreTrainedModel)}
    return any(_has_interface(base) for layer in layers for base in layer.__mro__)


def _has_interface(cls: type) -> bool:
    """Whether a layer's class uses an `AttentionInterface`.

    One of transformers' classes must name it in a method. For any other, one in its module is enough.
    """
    names = {name for name, value in globals_of(cls).items() if isinstance(value, AttentionInterface)}
    if not names or not cls.__module__.startswith("transformers."):
        return bool(names)
    methods = (inspect.unwrap(value) for value in vars(cls).values() if inspect.isfunction(value))
    return any(names.intersection(method.__code__.co_names) for method in methods)


def _is_part(model: PreTrainedModel) -> bool:
    """Whether a larger model is building this one. That model is checked whole, since a part may be a CNN."""
    builders = (call.frame.f_locals.get("self") for call in inspect.stack(0) if call.function == "__init__")
    return any(isinstance(builder, PreTrainedModel) and builder is not model for builder in builders)


def _refuse_own_classes(table: str, config: PreTrainedConfig, *_: Any, **__: Any) -> NoReturn:
    raise ValueError(
        f'attn_implementation="regard" cannot serve {type(config).__name__}, whose layers take their '
        f"attention from {table} and not from AttentionInterface. Load that model or part without it"
    )
