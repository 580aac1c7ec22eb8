"""Flax's `dot_product_attention`. Its layers pass an `attention_fn` only the keywords that it names."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from regard.jax import attention


def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    broadcast_dropout: bool = True,
    dropout_rng: Array | None = None,
    dropout_rate: float = 0.0,
    deterministic: bool = False,
    dtype: DTypeLike | None = None,
    precision: lax.PrecisionLike = None,
    module: Any = None,
    *,
    is_causal: bool = False,
    force_fp32_for_softmax: bool = False,
    qk_attn_weights_einsum: Any = None,
    attn_weights_value_einsum: Any = None,
) -> Array:
    """An `attention_fn` for `linen.MultiHeadDotProductAttention` and `nnx.MultiHeadAttention`.

    As in Flax, arrays are [batch..., tokens, heads, dim], a mask hides where it is 0, the causal diagonal
    starts at the top left, and a query that sees no key gives the mean of all values. The softmax is always
    in float32 and products keep their inputs' bits, which meets any `precision`.

    Raises:
        ValueError: for `sow_weights=True` and custom einsums, which need the weights in memory, and for
            `precision="8bit"`.
        TypeError: for 8-bit inputs.
    """
    unfused = {
        "module, which sow_weights=True passes,": module,
        "qk_attn_weights_einsum": qk_attn_weights_einsum,
        "attn_weights_value_einsum": attn_weights_value_einsum,
    }
    for name, given in unfused.items():
        if given is not None:
            raise ValueError(f"{name} must be None, since fused attention never holds the weights")
    rate = 0.0 if deterministic else dropout_rate
    if not 0 <= rate <= 1:
        raise ValueError(f"dropout_rate is {rate}; it must be from 0 to 1")
    if rate and dropout_rng is None:
        raise ValueError(f"dropout_rate is {rate}, which needs a JAX key as dropout_rng")

    q, k, v = (jnp.asarray(x, dtype or jnp.result_type(query, key, value)) for x in (query, key, value))
    _refuse_8_bits(q, precision)
    batch = q.shape[:-3]
    for name, array in (("query", q), ("key", k), ("value", v)):
        if array.ndim < 3 or array.shape[:-3] != batch:
            raise ValueError(
                f"{name} has shape {list(array.shape)}; it needs {list(batch)} and three more axes"
            )
    q, k, v = (x.reshape(math.prod(batch), *x.shape[-3:]) for x in (q, k, v))
    if bias is not None:
        bias = _with_one_batch_axis(bias, batch)
        bias = bias if bias.dtype == q.dtype else bias.astype(jnp.float32)
    if mask is not None:
        mask = _with_one_batch_axis(mask, batch).astype(bool)
    out: Array = _attend(q, k, v, bias, mask, dropout_rng, is_causal, rate, broadcast_dropout)
    return out.reshape(*batch, *out.shape[1:])


def _refuse_8_bits(q: Array, precision: lax.PrecisionLike) -> None:
    if q.dtype == jnp.float8_e4m3fn:
        raise TypeError("the inputs are float8_e4m3fn; for 8-bit products use regard.jax.attention")
    if precision == "8bit":
        raise ValueError("precision is '8bit', which Flax does not know; use regard.jax.attention")


def _with_one_batch_axis(values: ArrayLike, batch: tuple[int, ...]) -> Array:
    """Flattens the batch axes of a mask or bias. One that the whole batch shares keeps a size of 1."""
    array = jnp.asarray(values)
    array = jnp.expand_dims(array, range(3 - array.ndim))
    if math.prod(array.shape[:-3]) != 1:
        array = jnp.broadcast_to(array, (*batch, *array.shape[-3:]))
    return array.reshape(math.prod(array.shape[:-3]), *array.shape[-3:])


@partial(jax.jit, static_argnames=("causal", "rate", "broadcast"))
def _attend(
    q: Array,
    k: Array,
    v: Array,
    bias: Array | None,
    mask: Array | None,
    key: Array,
    causal: bool,
    rate: float,
    broadcast: bool,
) -> Array:
    keep = jnp.ones((1, k.shape[1]), bool)
    with jax.debug_infs(False):  # the lse of a query that sees no key is -inf
        if rate and broadcast:
            keep = jax.random.bernoulli(key, 1.0 - rate, (1, 1, q.shape[1], k.shape[1]))[0, 0]
            out, lse = _attend_to_kept(q, k, v, bias, mask, causal, keep)
        else:
            out, lse = attention(
                *(q, k, v),
                bias=bias,
                mask=mask,
                causal=causal,
                align="top_left",
                dropout_p=rate,
                rng_state=key if rate else None,
                return_lse=True,
            )
        # A query that sees no key gets 0 from Regard, and the mean of all values from Flax.
        blind = jnp.isneginf(lse).swapaxes(1, 2)[..., None]
    if mask is not None and k.shape[1] > 0:
        out = jnp.where(blind, _uniform(keep, v, q.shape[2]), out)
    return out / (1 - rate) if broadcast and 0 < rate < 1 else out


def _attend_to_kept(
    q: Array, k: Array, v: Array, bias: Array | None, mask: Array | None, causal: bool, keep: Array
) -> tuple[Array, Array]:
    """Dropout by one mask for all batch entries and heads, which the kernels cannot draw.

    A dropped weight still counts in the softmax's sum. So each key comes twice: with its value for the
    queries that keep it, and with zeros for those that drop it.
    """
    visible = jnp.tri(q.shape[1], k.shape[1], dtype=bool)[None, None] if causal else True
    if mask is not None:
        visible &= mask
    mask = jnp.concatenate([visible & keep[None, None], visible & ~keep[None, None]], -1)
    if bias is not None and bias.shape[-1] > 1:
        bias = jnp.concatenate([bias, bias], -1)
    k, v = jnp.concatenate([k, k], 1), jnp.concatenate([v, jnp.zeros_like(v)], 1)
    return attention(q, k, v, bias=bias, mask=mask, return_lse=True)


def _uniform(keep: Array, v: Array, heads: int) -> Array:
    """The result for queries that weigh all keys alike, before dropout's scale."""
    sums = jnp.einsum(
        "qk,bkhd->bqhd", keep.astype(v.dtype), v, precision="highest", preferred_element_type=jnp.float32
    )
    batch, queries, kv_heads, dim = sums.shape
    grouped = jnp.broadcast_to(sums[:, :, :, None], (batch, queries, kv_heads, heads // kv_heads, dim))
    return (grouped.reshape(batch, queries, heads, dim) / v.shape[1]).astype(v.dtype)
