"""Writing new tokens into a cache."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from regard import _native
from regard._arguments import LAYOUTS, choice
from regard.torch._launch import Tensors, shares_storage
from regard.torch._operators import LIBRARY
from regard.torch._private import needs_dispatcher, profiled, tangent_of
from regard.torch._refusals import not_a_tensor, require_dense_beside

_WRITTEN = ("k_cache", "v_cache", "q_out", "new_seqlens_kv")
_READ = ("k", "v", "k_descale", "v_descale", "seqlens_kv", "cu_seqlens", "page_table", "slots")
_TENSORS = (*_WRITTEN, *_READ, "q", "cos", "sin", "positions")


def append(
    k: Tensor,
    v: Tensor | None,
    k_cache: Tensor,
    v_cache: Tensor | None,
    *,
    layout: str = "bshd",
    seqlens_kv: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    page_table: Tensor | None = None,
    slots: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    q: Tensor | None = None,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    interleaved: bool = False,
    positions: Tensor | None = None,
    q_step: int = 1,
) -> tuple[Tensor | None, Tensor | None]:
    """Writes new k and v into their caches with one kernel. Nothing may need a gradient.

    Args:
        k, v: the new tokens. For a latent cache, v and `v_cache` are None. A view of a cache is copied first.
        k_cache, v_cache: in k's type, or in float8_e4m3fn, where larger values saturate. With `page_table` or
            `slots` they are [pages, page size, heads, dim]. Otherwise they are in the layout, which for
            "thd" means "bshd".
        layout: that of k, v and q.
        seqlens_kv: [b], the tokens that each sequence has cached, which the new ones follow.
        cu_seqlens: [b + 1], where each sequence's new tokens start, with "thd". Without it, each
            token is a sequence.
        page_table: [b, pages].
        slots: in place of `seqlens_kv`, each token's page * page size + row, or -1 to skip it.
        k_descale, v_descale: as `attention` takes them. An 8-bit cache holds the values divided by them.
        q: queries to rotate too.
        cos, sin: [positions, pairs], for rotary embedding of the first 2 * pairs columns of k and q.
        interleaved: whether a pair is two neighbours, or else columns n and n + pairs.
        positions: [b], that of each sequence's first new token. By default `seqlens_kv`.
        q_step: 1, or 0 to rotate all of a sequence's queries by that first position.

    Returns:
        The rotated q, and `seqlens_kv` with the new tokens; each is None where it was not given.
    """
    choice("q_step", q_step, (0, 1))
    choice("layout", layout, LAYOUTS)
    # fmt: off
    given = {
        "k": k, "v": v, "k_cache": k_cache, "v_cache": v_cache, "seqlens_kv": seqlens_kv,
        "cu_seqlens": cu_seqlens, "page_table": page_table, "slots": slots, "k_descale": k_descale,
        "v_descale": v_descale, "q": q, "cos": cos, "sin": sin, "positions": positions,
    }
    # fmt: on
    tensors = {
        name: _checked(name, tensor) for name, tensor in given.items() if tensor is not None or name == "k"
    }
    if q is not None:
        tensors["q_out"] = torch.empty_like(q, memory_format=torch.contiguous_format)
    if seqlens_kv is not None:
        tensors["new_seqlens_kv"] = torch.empty_like(seqlens_kv)
    options = layout, bool(interleaved), q_step == 0
    if needs_dispatcher(tensors.values()):
        require_dense_beside("k", tensors)
        torch.ops.regard.append(*map(tensors.get, _TENSORS), *options)
    else:
        launch_append(_apart_from_caches(tensors), *options)
    return tensors.get("q_out"), tensors.get("new_seqlens_kv")


def _checked(name: str, tensor: object) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise not_a_tensor(name, tensor)
    if torch.is_grad_enabled() and tensor.requires_grad:
        raise ValueError(f"{name} requires a gradient, but none flows through a cache; use torch.no_grad()")
    if tangent_of(tensor) is not None:
        raise ValueError(f"{name} has a tangent, but none flows through a cache; detach it")
    return tensor


def _apart_from_caches(tensors: Tensors) -> Tensors:
    """Copies any of k, v and q that is a view of a cache, since the kernel reads them while it writes."""
    caches = _caches(tensors)
    return tensors | {
        name: tensors[name].clone()
        for name in "kvq"
        if name in tensors and shares_storage(tensors[name], caches)
    }


def _caches(tensors: Tensors) -> list[Tensor]:
    return [tensors[name] for name in ("k_cache", "v_cache") if name in tensors]


def launch_append(tensors: Tensors, *options: Any) -> None:
    """Runs the library on plain tensors. The options are those of `regard._native.append`."""
    with profiled("regard::append"):
        _native.append(tensors, *options)
    torch.autograd.graph.increment_version(_caches(tensors))


def _by_name(arguments: Sequence[Any]) -> Tensors:
    return {name: tensor for name, tensor in zip(_TENSORS, arguments, strict=False) if tensor is not None}


def _kernel(*arguments: Any) -> None:
    launch_append(_apart_from_caches(_by_name(arguments)), *arguments[len(_TENSORS) :])


def _with_negated(*arguments: Any) -> None:
    """Resolves lazily negated tensors. PyTorch's own fallback fails on one that the operator writes."""
    for name, tensor in _by_name(arguments).items():
        if name in _WRITTEN and tensor.is_neg():
            raise ValueError(f"{name} is a lazily negated view, which cannot be written; use resolve_neg()")
    torch.ops.regard.append(*(x.resolve_neg() if isinstance(x, Tensor) else x for x in arguments))


def _fake(*arguments: Any) -> None:
    # A call with one meta tensor among real ones comes here too.
    require_dense_beside("k", _by_name(arguments))


_DECLARED = ", ".join(f"Tensor{f'({name}!)' if name in _WRITTEN else ''}? {name}" for name in _TENSORS)
LIBRARY.define(f"append({_DECLARED}, str layout, bool interleaved, bool q_at_first_position) -> ()")
LIBRARY.impl("append", _kernel, "CompositeExplicitAutograd")
LIBRARY.impl("append", _with_negated, "Negative")
torch.library.register_fake("regard::append", _fake, lib=LIBRARY)
