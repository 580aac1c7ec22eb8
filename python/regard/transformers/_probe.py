"""Tests whether a model's tokens may be rearranged, as continuous batching and context parallelism do.

They may be if, outside attention, each token's result depends only on the token and its `position_ids`. Two
tiny passes test that. In both, attention lets each token see only itself. The second has the tokens shuffled,
and must give the first one's results, shuffled in the same way.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from regard.transformers._attention import ATTEND
from regard.transformers._lazy_mask import lazy_mask
from regard.transformers._models import NAME, has_dynamic_frequencies, is_scaled_by_place, unmaskable_layers

_SHAPE = (2, 4)
_SHUFFLE = [6, 3, 0, 5, 2, 7, 1, 4]  # changes each token's place, and its neighbours
_RULE = ("causal", "window")


class Layer(NamedTuple):
    """One call of attention."""

    module: nn.Module
    rule: dict[str, Any]  # the options that its mask stands for
    k: Tensor
    v: Tensor


def refuse(purpose: str, reason: str) -> NoReturn:
    raise ValueError(f'attn_implementation="regard" cannot do {purpose} here: {reason}')


def require_regard(model: PreTrainedModel, purpose: str) -> None:
    if (name := model.config.get_text_config()._attn_implementation) != NAME:
        refuse(purpose, f"{type(model).__name__} is set to {name!r}")


def attending(attend: Callable[..., Tensor], tokens: Tensor, dtype: torch.dtype) -> dict[str, Any]:
    """Keywords for a pass in which every layer calls `attend`, with a mask that hides nothing."""
    batch, length = tokens.shape[:2]
    mask = lazy_mask((batch, 1, length, length), dtype, tokens.device, {})
    return {"attention_mask": mask, "use_cache": False, ATTEND: attend}


def probe_tokens(model: PreTrainedModel) -> Tensor:
    """Token ids from two thirds of the way through the vocabulary, away from the special tokens."""
    words: int = model.config.get_text_config().vocab_size
    return ((torch.arange(len(_SHUFFLE), device=model.device) + words * 2 // 3) % words).view(_SHAPE)


@torch.no_grad()
def evaluate(model: PreTrainedModel, **inputs: Any) -> Any:
    """Runs the model in evaluation mode, and restores each module's mode."""
    training = [(module, module.training) for module in model.modules()]
    try:
        return model.eval()(**inputs, return_dict=True)
    finally:
        for module, was_training in training:
            module.training = was_training


def are_close(a: Tensor, b: Tensor, dtype: torch.dtype) -> bool:
    tolerance = min(torch.finfo(dtype).eps ** 0.5, 0.03)
    return bool((a.float() - b.float()).norm() <= tolerance * b.float().norm())


def read_layers(model: PreTrainedModel, purpose: str) -> list[Layer]:
    """The model's calls of attention, in order. Raises if its tokens may not be rearranged."""
    require_regard(model, purpose)
    name = type(model).__name__
    if reason := _known_obstacle(model):
        refuse(purpose, f"{name} {reason}")
    tokens, first, second = probe_tokens(model), _Recorder(purpose), _Recorder(purpose)
    positions = torch.arange(_SHAPE[1], device=model.device).expand(_SHAPE)
    shuffled = {"input_ids": _shuffled(tokens), "position_ids": _shuffled(positions)}
    try:
        first.add(evaluate(model, input_ids=tokens, use_cache=False, **{ATTEND: first}))
        second.add(evaluate(model, **shuffled, **attending(second, tokens, model.dtype)))
    except (AttributeError, IndexError, RuntimeError, TypeError) as error:
        refuse(purpose, f"{name} fails on input_ids with position_ids and a 4-D mask: {error}")
    if not first.layers or first.tensors.keys() != second.tensors.keys():
        refuse(purpose, f"{name} does not hand its keywords on to attention")
    for what, tensor in first.tensors.items():
        if not are_close(second.tensors[what], _shuffled(tensor), model.dtype):
            refuse(
                purpose,
                f"{name} mixes tokens outside attention, or its positions are not position_ids from 0: "
                f"its {what} changes when they are rearranged",
            )
    return first.layers


def _known_obstacle(model: PreTrainedModel) -> str | None:
    """A reason to refuse that the configuration shows. Some of these would not show in a tiny pass."""
    config = model.config.get_text_config()
    if model.config.is_encoder_decoder or model.main_input_name != "input_ids":
        return "is not one stack of layers over input_ids"
    if kind := unmaskable_layers(config):
        return f"mixes tokens outside attention, in its {kind} layers"
    if has_dynamic_frequencies(config):
        return "takes its rotary frequencies from the largest position in a pass"
    return "scales queries by their place in the row" if is_scaled_by_place(config) else None


def _shuffled(tensor: Tensor) -> Tensor:
    return tensor.flatten(0, 1)[_SHUFFLE].reshape(tensor.shape)


class _Recorder:
    """Stands in for attention, and keeps each tensor of the pass as [batch, tokens, ...]."""

    def __init__(self, purpose: str) -> None:
        self.purpose = purpose
        self.layers: list[Layer] = []
        self.tensors: dict[str, Tensor] = {}

    def __call__(self, module: nn.Module, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        if any(isinstance(value, Tensor) and name != "sinks" for name, value in options.items()):
            name = type(module).__name__
            refuse(self.purpose, f"{name} has a bias, or a mask that is more than causal or a window")
        inputs = {"query": q, "key": k, "value": v}
        self.add({f"{name} in layer {len(self.layers)}": x.transpose(1, 2) for name, x in inputs.items()})
        self.layers.append(Layer(module, {name: options[name] for name in _RULE if options.get(name)}, k, v))
        return v.repeat_interleave(q.shape[1] // v.shape[1], 1)

    def add(self, values: Mapping[str, Any]) -> None:
        for what, value in values.items():
            if isinstance(value, Tensor):
                if value.shape[:2] != _SHAPE:
                    refuse(self.purpose, f"the model's {what} is not one for each token")
                self.tensors[what] = value
