"""The operators' counts for `FlopCounterMode`. As with PyTorch's attention, masks save nothing."""

from functools import partial
from typing import Any, TypeGuard

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from regard.torch._operators import OPERATORS, Operator

# How many matrix products an operation makes with k's head dim, and how many with v's. Backward makes the
# scores, dq and dk with the first, and dP and dv with the second. A product's tangent takes two more
# products, or one more where dout, which has no tangent, is a factor.
_PRODUCTS = {"forward": (1, 1), "backward": (3, 2), "tangent": (3, 3), "second": (7, 3)}


def _count(operator: Operator, *arguments: Any, out_val: Any) -> Any:
    key_products, value_products = _PRODUCTS[operator.operation]
    options, tensors, _ = operator.unflatten(arguments)
    call: dict[str, Any] = options | tensors
    q, v, layout = call["q"], call["v"], call["layout"]
    batch = call["cu_seqlens_q"].shape[0] - 1 if layout == "thd" else q.shape[layout.index("b")]
    pairs = _lengths(call, "q", "q") * _lengths(call, "k", "kv")
    pairs = int(pairs.sum()) if isinstance(pairs, Tensor) else batch * pairs
    return (
        2 * pairs * q.shape[layout.index("h")] * (key_products * q.shape[-1] + value_products * v.shape[-1])
    )


def _lengths(call: dict[str, Any], name: str, side: str) -> Any:
    """Each sequence's length as a tensor. If no real tensor holds the lengths, their upper bound."""
    tensor, layout, table = call[name], call["layout"], call.get("page_table")
    lengths, offsets = call.get(f"seqlens_{side}"), call.get(f"cu_seqlens_{side}")
    if _has_data(lengths):
        return lengths.long()
    if _has_data(offsets):
        return offsets.diff().long()
    if side == "kv" and table is not None:
        return table.shape[1] * tensor.shape[1]
    if layout == "thd":
        return call[f"max_seqlen_{side}"] or tensor.shape[0]
    return tensor.shape[layout.index("s")]


def _has_data(tensor: Tensor | None) -> TypeGuard[Tensor]:
    return type(tensor) is Tensor and not tensor.is_meta


for _name, _operator in OPERATORS.items():
    register_flop_formula(getattr(torch.ops.regard, _name), get_raw=True)(partial(_count, _operator))
