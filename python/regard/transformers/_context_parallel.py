"""A model whose sequence is split over the ranks of a group."""

import inspect
from functools import partial, update_wrapper
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.utils.weak import WeakIdKeyDictionary
from transformers import PreTrainedModel

from regard import distributed
from regard._arguments import choice
from regard.transformers._documents import from_offsets, from_positions
from regard.transformers._lazy_mask import is_prepared
from regard.transformers._models import has_relative_positions
from regard.transformers._passes import OFFSETS
from regard.transformers._probe import (
    are_close,
    attending,
    evaluate,
    probe_tokens,
    read_layers,
    refuse,
    require_regard,
)

_PURPOSE = "context parallelism"
_IGNORED = -100
_TOKENWISE = ("input_ids", "inputs_embeds", "position_ids", "token_type_ids")
_TAKEN = (
    *_TOKENWISE, *OFFSETS, "attention_mask", "labels", "shift_labels", "num_items_in_batch",
    "output_hidden_states", "return_dict",
)  # fmt: skip

_averaged = WeakIdKeyDictionary()  # the parameters that have their hook


def context_parallel(
    model: PreTrainedModel,
    *,
    group: ProcessGroup | None = None,
    strategy: str = "ring",
    average_gradients: bool = True,
) -> None:
    """From here on, each rank runs the model on its shard of the tokens. All give it the same whole batch.

    Args:
        model: on `attn_implementation="regard"`, with the same weights on all ranks. It is changed in place.
        group, strategy: as for `regard.distributed.attention`.
        average_gradients: the mean of the ranks' gradients is one device's. False leaves it to DDP or FSDP.

    Raises:
        ValueError: for a model that would give anything else than on one device.
    """
    choice("strategy", strategy, ("ring", "ulysses"))
    if isinstance(model.forward, _SplitForward):
        refuse(_PURPOSE, f"this {type(model).__name__} is split already")
    model.forward = _SplitForward(model, group, strategy, average_gradients)


class _SplitForward:
    """Replaces a model's `forward`: shards the inputs, runs the model on the shard, and joins the results."""

    def __init__(
        self, model: PreTrainedModel, group: ProcessGroup | None, strategy: str, average_gradients: bool
    ) -> None:
        update_wrapper(self, model.forward)
        self._model, self._forward, self._group, self._strategy = model, model.forward, group, strategy
        self._average_gradients = average_gradients
        layers = read_layers(model, _PURPOSE)
        self._rules = {layer.module: layer.rule for layer in layers}
        if any(layer.rule != self._rules[layer.module] for layer in layers):
            refuse(_PURPOSE, f"{type(model).__name__} calls one layer with several masks")
        self._predicts_next_token = _has_next_token_loss(model)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        given = dict(zip(inspect.signature(self._forward).parameters, arguments, strict=False)) | keywords
        given = {name: value for name, value in given.items() if value is not None}
        self._check(given)
        whole = {name: given[name] for name in _TOKENWISE if name in given}
        tokens = whole["input_ids" if "input_ids" in whole else "inputs_embeds"]
        length = tokens.shape[1]
        segments = _segments(self._model, given, tokens)
        targets = self._targets(given, segments)
        whole.setdefault("position_ids", torch.arange(length, device=tokens.device)[None])
        self._hook_gradients(whole)

        own = {name: self._shard(tensor) for name, tensor in whole.items()}
        attend = partial(self._attend, length, None if segments is None else self._shard(segments))
        own |= attending(attend, next(iter(own.values())), self._model.dtype)
        own |= {name: given[name] for name in ("output_hidden_states",) if name in given}
        outputs = self._forward(**own, return_dict=True)

        fields = dict(outputs)
        if targets is not None:  # whole logits would take the memory that the split saves
            loss = self._loss(fields.pop("logits"), targets, given.get("num_items_in_batch"))
        fields = {name: self._whole(name, value, length) for name, value in fields.items()}
        outputs = type(outputs)(**fields if targets is None else fields | {"loss": loss})
        return outputs if given.get("return_dict", self._model.config.return_dict) else outputs.to_tuple()

    def _check(self, given: dict[str, Any]) -> None:
        """Refuses bad inputs. It first checks that all ranks got the same, so that all raise or none does."""
        batches: list[Any] = [None] * dist.get_world_size(self._group)
        dist.all_gather_object(batches, {name: _digest(value) for name, value in given.items()}, self._group)
        for rank, batch in enumerate(batches):
            for name in batches[0] | batch:
                if batch.get(name) != batches[0].get(name):
                    refuse(_PURPOSE, f"{name} differs between ranks 0 and {rank}; give all the same batch")
        require_regard(self._model, _PURPOSE)
        for name, value in given.items():
            if name not in _TAKEN and not (isinstance(value, int) and not value):
                refuse(_PURPOSE, f"{name} is given, and a split pass does not take it")
        if ("input_ids" in given) == ("inputs_embeds" in given):
            refuse(_PURPOSE, "give either input_ids or inputs_embeds")
        if is_prepared(given.get("attention_mask")):
            refuse(_PURPOSE, "attention_mask is 4-D or a dict; it must be [batch, tokens]")
        shape = given["input_ids" if "input_ids" in given else "inputs_embeds"].shape
        for name in ("position_ids", "token_type_ids", "attention_mask", "labels", "shift_labels"):
            if name in given and given[name].shape[1:] != shape[1:2]:
                refuse(
                    _PURPOSE, f"{name} has shape {list(given[name].shape)}; it must be [batch, {shape[1]}]"
                )

    def _targets(self, given: dict[str, Any], segments: Tensor | None) -> Tensor | None:
        """Each token's next label. The shift comes before sharding, since the next may be another rank's."""
        if "labels" not in given:
            return None
        if not self._predicts_next_token:
            name = type(self._model).__name__
            refuse(_PURPOSE, f"labels is given, but {name}'s loss is not that of the next token alone")
        targets: Tensor = given["shift_labels"] if "shift_labels" in given else _shifted(given["labels"])
        if segments is not None:
            trailing = (segments == 0) & (segments.cumsum(1) > 0)
            if (targets[trailing.to(targets.device)] != _IGNORED).any():
                refuse(_PURPOSE, f"labels count the padding; set them to {_IGNORED} there")
        return targets

    def _shard(self, whole: Tensor) -> Tensor:
        return distributed.shard(whole, group=self._group)

    def _attend(
        self, length: int, ids: Tensor | None, module: nn.Module, *qkv: Tensor, **options: Any
    ) -> Any:
        options |= self._rules[module]
        if ids is not None:
            options["segment_ids_q"] = options["segment_ids_kv"] = ids.to(qkv[0].device)
        return distributed.attention(
            *qkv, group=self._group, strategy=self._strategy, length=length, **options
        )

    def _loss(self, logits: Tensor, targets: Tensor, count: Tensor | int | None) -> Tensor:
        """A loss whose value is that of the whole batch, and whose gradient comes from this rank's shard."""
        targets = targets.to(logits.device)
        own = self._shard(targets - _IGNORED) + _IGNORED  # `shard` pads with zeros
        share = F.cross_entropy(logits.flatten(0, 1).float(), own.flatten(), reduction="sum")
        total = share.detach().clone()
        dist.all_reduce(total, group=self._group)
        count = (targets != _IGNORED).sum() if count is None else torch.as_tensor(count).to(logits.device)
        return (total + (self._scaled(share) - share.detach())) / count

    def _whole(self, name: str, own: Any, length: int) -> Any:
        """Gathers one field of the model's output from all ranks."""
        if name in ("logits", "last_hidden_state"):
            return distributed.unshard(self._scaled(own), length=length, group=self._group)
        if name != "hidden_states":
            refuse(_PURPOSE, f"the model gives {name}, which a split pass does not")
        return tuple(self._whole("last_hidden_state", state, length) for state in own)

    def _scaled(self, own: Tensor) -> Tensor:
        """Multiplies the gradient by the number of ranks, so that the mean over ranks gives the sum."""
        ranks = dist.get_world_size(self._group)
        return _with_hook(own, lambda gradient: gradient * ranks)

    def _hook_gradients(self, whole: dict[str, Tensor]) -> None:
        """Averages gradients over the ranks. Each pass does this, since adapters may be added later."""
        mean = partial(_mean, self._group)
        if "inputs_embeds" in whole:
            whole["inputs_embeds"] = _with_hook(whole["inputs_embeds"], mean)
        for parameter in self._model.parameters() if self._average_gradients else ():
            if parameter.requires_grad and parameter not in _averaged:
                _averaged[parameter] = parameter.register_hook(mean)


def _segments(model: PreTrainedModel, given: dict[str, Any], tokens: Tensor) -> Tensor | None:
    """Each token's document, and 0 for padding. None if every row is one whole document."""
    (batch, length), positions = tokens.shape[:2], given.get("position_ids")
    real = given["attention_mask"].to(tokens.device, bool) if "attention_mask" in given else None
    if "cu_seq_lens_q" in given:
        ids = from_offsets(given["cu_seq_lens_q"], batch, length, tokens.device).ids + 1
    elif positions is not None:
        ids = from_positions(positions, real, batch).ids + 1
        if real is None and ((positions.diff() > 1) & (ids.diff() == 0)).any():
            refuse(_PURPOSE, "position_ids skip ahead; give an attention_mask if no document starts there")
    else:
        ids = torch.ones(batch, length, dtype=torch.long, device=tokens.device)
    if real is not None:
        if (F.pad(real, (1, 1)).diff().sum(1) > 2).any():
            refuse(_PURPOSE, "attention_mask has padding between tokens; pad only a row's ends")
        ids = ids * real
    needs_positions = positions is None and not has_relative_positions(model.config.get_text_config())
    if needs_positions and ((ids != ids[:, :1]) & (ids != 0)).any():  # a document starts within a row
        refuse(_PURPOSE, f"{type(model).__name__} has absolute positions; give position_ids")
    return None if ((ids == ids[:, :1]) & (ids != 0)).all() else ids


def _has_next_token_loss(model: PreTrainedModel) -> bool:
    """Whether the model's own loss, on a tiny batch, is the plain cross-entropy of the next token."""
    if not model.can_generate():
        return False
    tokens = probe_tokens(model)
    outputs = evaluate(model, input_ids=tokens, labels=tokens, use_cache=False)
    expected = F.cross_entropy(outputs.logits.flatten(0, 1).float(), _shifted(tokens).flatten())
    return outputs.get("loss") is not None and are_close(outputs.loss, expected, torch.float32)


def _shifted(labels: Tensor) -> Tensor:
    return F.pad(labels[:, 1:], (0, 1), value=_IGNORED)


def _digest(value: Any) -> Any:
    """A small checksum, by which ranks compare their batches."""
    if not isinstance(value, Tensor):
        return value if isinstance(value, int) else type(value).__name__
    rows = (value.detach().sum(-1) if value.ndim == 3 else value.detach()).flatten().double()
    return list(value.shape), repr(float(rows @ torch.arange(1, len(rows) + 1).to(rows)))


def _with_hook(tensor: Tensor, hook: Any) -> Tensor:
    """A view of `tensor` with a gradient hook, which leaves the tensor's other uses alone."""
    view = tensor.view_as(tensor)
    if view.requires_grad:
        view.register_hook(hook)
    return view


def _mean(group: ProcessGroup | None, gradient: Tensor) -> Tensor:
    mean = (gradient / dist.get_world_size(group)).contiguous()
    dist.all_reduce(mean, group=group)
    return mean
