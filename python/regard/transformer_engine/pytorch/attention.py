"""TransformerEngine's `DotProductAttention`."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from regard._arguments import Options, choice
from regard._renaming import renaming
from regard.distributed._attention import largest_of_all
from regard.torch._attention import largest_by_head
from regard.torch._autograd import attend
from regard.torch._dropout import draw_rng_state
from regard.torch._launch import Tensors
from regard.transformer_engine.pytorch._context_parallel import (
    Groups,
    SumGradient,
    attend_in_parallel,
    larger_than_one,
)
from regard.transformer_engine.pytorch._conventions import MaskType, mask_type, score_terms, unpacked, window
from regard.transformer_engine.pytorch._sequences import Mask, packed, padded, visible

_FORMATS = ("sbhd", "bshd", "thd")
_NAMES = {
    "q": "query_layer",
    "k": "key_layer",
    "v": "value_layer",
    "bias": "core_attention_bias",
    "scale": "softmax_scale",
    "dropout_p": "attention_dropout",
    "sinks": "softmax_offset",
    **dict.fromkeys(("mask", "segment_ids_q", "segment_ids_kv"), "attention_mask"),
    **{f"seqlens_{side}": f"cu_seqlens_{side}.diff()" for side in ("q", "kv")},
}


def _refuse_foreign(
    inference_params: object, fp8_output: object, policies: object, score_mods: Sequence[object]
) -> None:
    """Raises for the arguments that only TransformerEngine itself can carry out."""
    if inference_params is not None or fp8_output:
        name = "fp8_output" if fp8_output else "inference_params"
        raise ValueError(f"{name} is given, but it needs the rest of TransformerEngine")
    if policies is not None:
        raise ValueError("thd_attention_policies is given; make one call for each mask type and window")
    if score_mods.count(None) < len(score_mods):
        raise ValueError("score_mod and its kin must be None, since they build cuDNN's graphs")


class DotProductAttention(torch.nn.Module):
    """Attention with TransformerEngine's arguments and conventions. docs/migrating.md lists what differs.

    The numbers of heads count all tensor-parallel ranks. The result merges heads and head dim. With
    `return_max_logit` it is a pair, with each head's largest score.
    """

    softmax_offset: Tensor | None
    _sums_offset_gradient = True  # in TransformerEngine, every context-parallel rank gets the full sum

    def __init__(
        self,
        num_attention_heads: int,
        kv_channels: int | tuple[int, int],
        num_gqa_groups: int | None = None,
        attention_dropout: float = 0.0,
        qkv_format: str = "sbhd",
        attn_mask_type: str = "causal",
        window_size: Sequence[int] | None = None,
        bottom_right_diagonal: bool | None = None,
        softcap: float = 0.0,
        sequence_parallel: bool = False,
        tp_size: int = 1,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        tp_group: ProcessGroup | None = None,
        layer_number: int | None = None,
        attention_type: str = "self",
        cp_group: Groups | None = None,
        cp_global_ranks: Sequence[int] | None = None,
        cp_stream: torch.cuda.Stream | None = None,
        cp_comm_type: str = "p2p",
        softmax_scale: float | None = None,
        softmax_type: str = "vanilla",
        return_max_logit: bool | None = False,
        name: str | None = None,
    ) -> None:
        super().__init__()
        choice("attention_type", attention_type, ("self", "cross"))
        choice("softmax_type", softmax_type, ("vanilla", "off-by-one", "learnable"))
        kind = mask_type(attn_mask_type)
        left, right = window(window_size, kind)
        self.window_size = None if left is None else (left, right or 0)
        self.qkv_format, self.attn_mask_type, self.attention_type = qkv_format, kind.name, attention_type
        self.bottom_right_diagonal, self.return_max_logit = bottom_right_diagonal, bool(return_max_logit)
        self.softcap = softcap
        self.layer_number, self.name = 1 if layer_number is None else layer_number, name
        self.deterministic = os.environ.get("NVTE_ALLOW_NONDETERMINISTIC_ALGO") == "0"

        self.tp_size = tp_size if tp_group is None else tp_group.size()
        self.set_tensor_parallel_group(tp_group)
        self.set_context_parallel_group(cp_group, cp_global_ranks, cp_stream, cp_comm_type)
        self.num_attention_heads = num_attention_heads
        self.num_gqa_groups = num_attention_heads if num_gqa_groups is None else num_gqa_groups
        if num_attention_heads % self.num_gqa_groups:
            raise ValueError(
                f"num_gqa_groups is {num_gqa_groups}; it must divide {num_attention_heads} heads"
            )
        self.num_gqa_groups_per_partition = self.num_gqa_groups // self.tp_size
        dims = (kv_channels, kv_channels) if isinstance(kv_channels, int) else kv_channels
        self.hidden_size_per_attention_head_k, self.hidden_size_per_attention_head_v = dims
        self.softmax_scale = dims[0] ** -0.5 if softmax_scale is None else softmax_scale

        self.attention_dropout, self.softmax_type = attention_dropout, softmax_type
        self.rng_states_tracker = None
        if get_rng_state_tracker is not None and not sequence_parallel:
            self.rng_states_tracker = get_rng_state_tracker()
        if softmax_type == "vanilla":
            self.softmax_offset = None
        else:
            device = "cuda" if torch.cuda.is_available() else "cpu"
            zeros = torch.zeros(num_attention_heads // self.tp_size, device=device)
            self.softmax_offset = torch.nn.Parameter(zeros) if softmax_type == "learnable" else zeros

    def set_tensor_parallel_group(self, tp_group: ProcessGroup | None) -> None:
        self.tp_group = tp_group

    def set_context_parallel_group(
        self,
        cp_group: Groups | None,
        cp_global_ranks: Sequence[int] | None,
        cp_stream: torch.cuda.Stream | None,
        cp_comm_type: str = "p2p",
    ) -> None:
        """Regard needs neither the global ranks nor a second stream."""
        self.cp_group, self.cp_comm_type = cp_group, cp_comm_type
        self.cp_global_ranks, self.cp_stream = cp_global_ranks, cp_stream

    def forward(
        self,
        query_layer: Tensor | None = None,
        key_layer: Tensor | None = None,
        value_layer: Tensor | None = None,
        attention_mask: Mask = None,
        qkv_format: str | None = None,
        cu_seqlens_q: Tensor | None = None,
        cu_seqlens_kv: Tensor | None = None,
        cu_seqlens_q_padded: Tensor | None = None,
        cu_seqlens_kv_padded: Tensor | None = None,
        max_seqlen_q: int | None = None,
        max_seqlen_kv: int | None = None,
        attn_mask_type: str | None = None,
        window_size: Sequence[int] | None = None,
        bottom_right_diagonal: bool | None = None,
        softcap: float | None = None,
        checkpoint_core_attention: bool = False,
        core_attention_bias_type: str = "no_bias",
        core_attention_bias: Tensor | None = None,
        alibi_slopes: Tensor | None = None,
        fast_zero_fill: bool = True,
        inference_params: None = None,
        pad_between_seqs: bool | None = None,
        fp8_output: bool | None = False,
        bf16_backward: bool | None = False,
        num_splits: int | None = 1,
        score_mod: None = None,
        score_mod_bprop: None = None,
        score_mod_tensors: None = None,
        score_mod_bprop_tensors: None = None,
        qkv_layer: Tensor | None = None,
        kv_layer: Tensor | None = None,
        qkv_interleave_dim: int = -3,
        thd_attention_policies: None = None,
        thd_attention_policy_dispatch: str = "auto",
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Arguments that only steer TransformerEngine's kernels have no effect.

        Raises:
            ValueError: for `inference_params`, `fp8_output`, `thd_attention_policies` and the `score_mod*`
                arguments; and for a soft cap beside a `pre_scale_bias`.
        """
        score_mods = score_mod, score_mod_bprop, score_mod_tensors, score_mod_bprop_tensors
        _refuse_foreign(inference_params, fp8_output, thd_attention_policies, score_mods)
        tensors: dict[str, Any] = {"q": query_layer, "k": key_layer, "v": value_layer}
        if qkv_layer is not None or kv_layer is not None:
            tensors = unpacked((query_layer, key_layer, value_layer), qkv_layer, kv_layer, qkv_interleave_dim)
        layout, kind = qkv_format or self.qkv_format, mask_type(attn_mask_type or self.attn_mask_type)
        self._check(layout, *tensors.values())

        options = self._options(layout, kind, window_size, bottom_right_diagonal, softcap)
        sums, starts = (cu_seqlens_q, cu_seqlens_kv), (cu_seqlens_q_padded, cu_seqlens_kv_padded)
        if layout == "thd":
            tensors.update(packed(kind, sums, starts))
            if not (isinstance(max_seqlen_q, Tensor) or isinstance(max_seqlen_kv, Tensor)):
                # They are only hints, and a tensor's value is not worth waiting for.
                options["max_seqlen_q"], options["max_seqlen_kv"] = max_seqlen_q, max_seqlen_kv
        elif kind.padding:
            tensors.update(padded(kind, self.attention_type == "cross", attention_mask, sums))
        elif attention_mask is not None:
            tensors["mask"] = visible(kind, attention_mask)
        if core_attention_bias_type != "no_bias" or not (core_attention_bias is alibi_slopes is None):
            terms = core_attention_bias_type, core_attention_bias, alibi_slopes
            tensors.update(score_terms(*terms, tensors["q"], options))

        results = self._attend(options, tensors)
        out = results[0].flatten(-2).contiguous()
        if len(results) == 1:
            return out
        groups = () if self.cp_group is None else larger_than_one(self.cp_group)
        return out, largest_of_all(results[1], groups) if groups else largest_by_head(results[1])

    def _check(self, layout: str, q: Tensor, k: Tensor, v: Tensor) -> None:
        if layout not in _FORMATS:
            choice("qkv_format", layout, _FORMATS)
        if not (isinstance(q, Tensor) and isinstance(k, Tensor) and isinstance(v, Tensor)):
            types = ", ".join(type(given).__name__ for given in (q, k, v))
            raise TypeError(f"query_layer, key_layer and value_layer have types {types}; all must be tensors")
        keys, values, heads = k.shape, v.shape, self.num_gqa_groups_per_partition
        dims = self.hidden_size_per_attention_head_k, self.hidden_size_per_attention_head_v
        if not len(keys) == len(values) == len(layout) or keys[-2] != heads or (keys[-1], values[-1]) != dims:
            raise ValueError(
                f"key_layer and value_layer have shapes {list(keys)} and {list(values)}; "
                f"they must be {layout!r} with {heads} heads, of dims {dims[0]} and {dims[1]}"
            )

    def _options(
        self,
        layout: str,
        kind: MaskType,
        size: Sequence[int] | None,
        diagonal: bool | None,
        softcap: float | None,
    ) -> Options:
        """Regard's options. Unused ones are left out, since each costs host time."""
        bottom_right = diagonal if kind.bottom_right is None else kind.bottom_right
        if bottom_right is None:
            bottom_right = self.bottom_right_diagonal is None or self.bottom_right_diagonal
        options: Options = {"layout": layout, "scale": self.softmax_scale, "causal": kind.causal}
        options["align"] = "bottom_right" if bottom_right else "top_left"
        if (size := self.window_size if size is None else size) is not None:
            options["window_left"], options["window_right"] = window(size, kind)
        if softcap := self.softcap if softcap is None else softcap:
            options["softcap"] = softcap
        if self.deterministic:
            options["deterministic"] = True
        return options

    @renaming(**_NAMES)
    def _attend(self, options: Options, tensors: Tensors) -> Sequence[Tensor]:
        if self.attention_dropout and self.training:
            options["dropout_p"] = self.attention_dropout
            tensors["rng_state"] = self._draw(tensors["q"].device)
        if (offset := self.softmax_offset) is not None:
            tensors["sinks"] = offset if self.softmax_type == "learnable" else offset.to(tensors["q"].device)
        if self.cp_group is None or not (groups := larger_than_one(self.cp_group)):
            return attend(options, tensors, False, self.return_max_logit)
        if offset is not None and offset.requires_grad and self._sums_offset_gradient:
            tensors["sinks"] = SumGradient.apply(offset, groups)
        results: list[Tensor] = attend_in_parallel(
            self.cp_group, self.cp_comm_type, options, tensors, self.return_max_logit
        )
        return results

    def _draw(self, device: torch.device) -> Tensor:
        if self.rng_states_tracker is None:
            return draw_rng_state(device)
        with self.rng_states_tracker.fork():
            return draw_rng_state(device)

    def get_extra_state(self) -> Tensor:
        """What TransformerEngine saves without FP8, so that it loads this module's checkpoints."""
        return torch.empty(0, dtype=torch.uint8)

    def set_extra_state(self, state: Any) -> None:
        """Ignores the state without unpickling it, since it holds only FP8's scales."""

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Some releases of TransformerEngine save the extra state under another key, and some not at all."""
        state_dict.setdefault(f"{prefix}_extra_state", None)
        state_dict.pop(f"{prefix}fused_attention._extra_state", None)
        super()._load_from_state_dict(state_dict, prefix, *rest)
