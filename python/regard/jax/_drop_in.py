"""`jax.nn.dot_product_attention`, with the conventions of its default implementation."""

import operator
from numbers import Integral
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from regard._arguments import Options, Window, choice
from regard._renaming import renaming
from regard.jax._attention import attend, read_arguments
from regard.jax._operation import Arrays

_HIDDEN_SCORE = -0.7 * float(np.finfo(np.float32).max)  # JAX's stand-in for minus infinity


def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    implementation: Literal["xla"] | None = None,
    return_residual: bool = False,
) -> Any:
    """A drop-in for `jax.nn.dot_product_attention`.

    As there, the diagonal starts at the top left, a query that sees no key gives the mean of all values,
    and the residual has the query's type and layout and carries no gradient. It has no dropout, so a Flax
    layer needs `regard.flax.dot_product_attention`.
    """
    choice("implementation", implementation, (None, "xla"))
    shape = jnp.shape(query)
    q, k, v = (_with_four_axes(array) for array in (query, key, value))
    if q.dtype == jnp.float8_e4m3fn:  # a traced scale and the residual would be rounded to it
        raise TypeError("query is float8_e4m3fn; for 8-bit products use regard.jax.attention")
    if k.shape != v.shape:
        raise ValueError(f"value has shape {list(v.shape)}; it must have the shape of key, {list(k.shape)}")
    q, factor = _with_scale(q, scale)
    first, last = _band(is_causal, local_window_size)
    if first is not None and last is not None and first > last:
        first, last, mask = None, None, False

    keywords = {
        "scale": factor,
        "bias": None if bias is None else _as_bias(bias, q),
        "mask": None if mask is None else _with_four_axes(mask),
        "seqlens_q": _clipped(query_seq_lengths, q),
        "seqlens_kv": _clipped(key_value_seq_lengths, k),
    }
    # A query that sees no key is "blind". Regard gives it 0, and JAX the mean of all values.
    may_be_blind = mask is not None or key_value_seq_lengths is not None or _blinds(first, last, q, k)
    with jax.debug_infs(False):  # the lse of a query that sees no key is -inf, but the caller never gets that
        results = _attend(q, k, v, may_be_blind or return_residual, keywords, (first, last))
        out = results["out"]
        if may_be_blind and k.shape[1] > 0:
            out = _mean_where_blind(out, results["lse"], v, keywords["seqlens_q"])
        if not return_residual:
            return out.reshape(shape)
        lse = jnp.maximum(lax.stop_gradient(results["lse"]), _HIDDEN_SCORE)
    return out.reshape(shape), lse.swapaxes(1, 2).astype(q.dtype).reshape(shape[:-1])


@renaming(q="query", k="key", v="value", seqlens_q="query_seq_lengths", seqlens_kv="key_value_seq_lengths")
def _attend(q: Array, k: Array, v: Array, return_lse: bool, keywords: dict[str, Any], band: Window) -> Arrays:
    operation, arrays = read_arguments(q, k, v, return_lse, keywords)
    results: Arrays = attend(operation.with_options(**_band_options(*band)), arrays)
    return results


def _with_four_axes(values: ArrayLike) -> Array:
    array = jnp.asarray(values)
    return jnp.expand_dims(array, range(4 - array.ndim))


def _with_scale(q: Array, scale: ArrayLike | None) -> tuple[Array, float | None]:
    """The query and a constant scale. The kernels take only a constant, so a traced scale multiplies q."""
    if scale is None:
        return q, None
    if np.size(scale) != 1:
        raise ValueError(f"scale has shape {list(np.shape(scale))}; it must be one number")
    if isinstance(scale, jax.core.Tracer):
        return (q.astype(jnp.float32) * scale.astype(jnp.float32).reshape(())).astype(q.dtype), 1.0
    return q, float(np.asarray(scale).item())


def _as_bias(values: ArrayLike, q: Array) -> Array:
    bias = _with_four_axes(values)
    return bias if bias.dtype == q.dtype else bias.astype(jnp.float32)


def _clipped(lengths: ArrayLike | None, tokens: Array) -> Array | None:
    if isinstance(lengths, np.ndarray):  # before JAX wraps an int64 around
        lengths = lengths.clip(0, tokens.shape[1])
    return None if lengths is None else jnp.clip(jnp.asarray(lengths), 0, tokens.shape[1])


def _band(is_causal: bool, window: Any) -> Window:
    """(first, last), where query i sees the keys from i + first to i + last. None is an open side."""
    if window is None:
        return None, 0 if is_causal else None
    try:
        left, right = map(operator.index, (window, window) if isinstance(window, Integral) else window)
    except (TypeError, ValueError):
        raise TypeError(
            f"local_window_size is {window!r}; it must be a constant integer, or a pair of them"
        ) from None
    return -left, min(right, 0) if is_causal else right


def _band_options(first: int | None, last: int | None) -> Options:
    """The band as Regard's options.

    A negative window size puts JAX's band beside the diagonal. Regard's window always contains its diagonal,
    so `shift` moves that into the band.
    """
    if first is None or last is None:
        return {"shift": 0, "causal": last is not None}
    shift = max(first, min(0, last))
    return {"shift": shift, "window_left": shift - first, "window_right": last - shift}


def _blinds(first: int | None, last: int | None, q: Array, k: Array) -> bool:
    """Whether the band hides every key from the first query or from the last."""
    return first is not None and last is not None and (last < 0 or q.shape[1] - 1 + first >= k.shape[1])


@jax.jit
def _mean_where_blind(out: Array, lse: Array, v: Array, lengths: Array | None) -> Array:
    blind = jnp.isneginf(lse).swapaxes(1, 2)
    if lengths is not None:
        blind &= jnp.arange(out.shape[1], dtype=lengths.dtype)[None, :, None] < lengths[:, None, None]
    batch, _, kv_heads, dim = v.shape
    heads = out.shape[2]
    mean = v.mean(1, jnp.float32).astype(out.dtype)[:, :, None]
    means = jnp.broadcast_to(mean, (batch, kv_heads, heads // kv_heads, dim)).reshape(batch, heads, dim)
    return jnp.where(blind[..., None], means[:, None], out)
