"""`attention` and `explain`: they read the arguments, derive dropout's state, and bind the primitive."""

import os
from collections.abc import Mapping
from functools import partial
from typing import Any, Literal, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from regard._arguments import KEYWORDS, Window, read_keywords, results_for
from regard._native import judge
from regard._reports import Explanation, explain_call
from regard.jax import _derivatives  # noqa: F401 (it registers the primitive's rules)
from regard.jax._launch import first_device, platform_of
from regard.jax._operation import Arrays, Operation, specs
from regard.jax._primitive import bind
from regard.jax._untracked import key_of_own_shard


@overload
def attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    *,
    return_lse: Literal[False] = False,
    return_max_logit: Literal[False] = False,
    **keywords: Any,
) -> Array: ...
@overload
def attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    *,
    return_lse: Literal[True],
    return_max_logit: Literal[False] = False,
    **keywords: Any,
) -> tuple[Array, Array]: ...
@overload
def attention(q: ArrayLike, k: ArrayLike, v: ArrayLike, **keywords: Any) -> Any: ...
def attention(  # type: ignore[misc]
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    *,
    layout: str = "bshd",
    scale: float | None = None,
    causal: bool = False,
    window: Window | None = None,
    align: str | None = None,
    mask: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    alibi_slopes: ArrayLike | None = None,
    softcap: float | None = None,
    sinks: ArrayLike | None = None,
    dropout_p: float = 0.0,
    rng_state: ArrayLike | None = None,
    seqlens_q: ArrayLike | None = None,
    seqlens_kv: ArrayLike | None = None,
    cu_seqlens_q: ArrayLike | None = None,
    cu_seqlens_kv: ArrayLike | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_kv: int | None = None,
    segment_ids_q: ArrayLike | None = None,
    segment_ids_kv: ArrayLike | None = None,
    segment_pos_q: ArrayLike | None = None,
    segment_pos_kv: ArrayLike | None = None,
    page_table: ArrayLike | None = None,
    draft_mask: ArrayLike | None = None,
    q_descale: ArrayLike | None = None,
    k_descale: ArrayLike | None = None,
    v_descale: ArrayLike | None = None,
    precision: str | None = None,
    block_indices: ArrayLike | None = None,
    block_mask_indices: ArrayLike | None = None,
    block_masks: ArrayLike | None = None,
    relative_bias: ArrayLike | None = None,
    score_function: str | None = None,
    score_floats: ArrayLike | None = None,
    score_integers: ArrayLike | None = None,
    deterministic: bool | None = None,
    return_lse: bool = False,
    return_max_logit: bool = False,
    backend: str | None = None,
    dropout_rate: float | None = None,
) -> Array | tuple[Array, ...]:
    """Fused attention, under `jit`, `grad`, `jvp`, `vmap`, `remat` and sharding. See docs/jax.md.

    The keywords are those of `regard.torch.attention`, with a JAX key as `rng_state`, which dropout needs.
    Under `jit`, those that are not arrays must be static.

    `dropout_rate` lets Flax linen use this function as its `attention_fn`: linen passes only the keywords
    that the signature names. Where it is given, `mask` may hold Flax's 0/1 floats, and `precision` may be
    JAX's. A layer that applies dropout raises, and needs `regard.flax.dot_product_attention`.

    Returns:
        `out` in q's layout, or a tuple of it and what else is asked for. `out` and `lse` have first and
        second derivatives by q, k, v, bias and sinks. With `relative_bias` or a score function they have
        gradients alone, also by `relative_bias` and `score_floats`.

    Raises:
        TypeError, ValueError: for bad input.
        regard.Unsupported: if the named back end cannot run the call.
    """
    keywords = {name: value for name, value in locals().items() if name in KEYWORDS}
    if dropout_rate and not deterministic:
        raise ValueError(
            f"dropout_rate is {dropout_rate}; give dropout_p and rng_state, "
            "or give a Flax layer attention_fn=regard.flax.dot_product_attention"
        )
    if dropout_rate is not None:  # a linen layer is calling
        keywords["mask"] = None if mask is None else jnp.asarray(mask, bool)
        if precision != "8bit":  # it is the layer's `lax.Precision`, and exact products meet any
            keywords["precision"] = None
    operation, arrays = read_arguments(q, k, v, return_lse, keywords, return_max_logit)
    results = attend(operation, arrays)
    if return_max_logit:
        scores = results["max_scores"]
        results["max_scores"] = scores.max((0, 2) if scores.ndim == 3 else 1, initial=-jnp.inf)
    return tuple(results[name] for name in operation.results) if len(results) > 1 else results["out"]


def explain(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    *,
    return_lse: bool = False,
    return_max_logit: bool = False,
    **keywords: Any,
) -> Explanation:
    """What `attention` would run for these arguments, and each back end's verdict. It runs nothing.

    It answers for q's device, or for JAX's default device where q is traced or a `ShapeDtypeStruct`.
    """
    placed = isinstance(q, Array) and not isinstance(q, jax.core.Tracer)
    device = next(iter(q.devices())) if placed else jax.local_devices()[0]  # type: ignore[union-attr]
    operation, arrays = read_arguments(q, k, v, return_lse, keywords, return_max_logit)
    tensors = specs(jax.eval_shape(_with_random_words, arrays), first_device(platform_of(device)))
    return explain_call(operation.options, tensors, operation.results)


def read_arguments(
    q: Any, k: Any, v: Any, return_lse: bool, keywords: Mapping[str, Any], return_max_logit: bool = False
) -> tuple[Operation, Arrays]:
    """Separates a call into its static part and its arrays, and checks their Python types."""
    options, arrays = read_keywords(q, k, v, keywords)
    for name, array in arrays.items():
        if not isinstance(array, Array | np.ndarray | np.generic | jax.ShapeDtypeStruct):
            raise TypeError(f"{name} has type {type(array).__name__}; it must be a JAX or NumPy array")
        _require_fit(name, array)
    if options["dropout_p"] and "rng_state" not in arrays:
        raise ValueError(f"dropout_p is {options['dropout_p']}, which needs a JAX key as rng_state")
    if options["backend"] is None:
        # The workspace is sized when the call is compiled, so the back end may not change afterwards.
        options["backend"] = os.environ.get("REGARD_BACKEND") or None
    return Operation.of("forward", options, results_for(return_lse, return_max_logit)), arrays


def _require_fit(name: str, array: Any) -> None:
    """Refuses a NumPy integer that would wrap around when JAX narrows it to 32 bits."""
    if isinstance(array, np.ndarray) and np.issubdtype(array.dtype, np.integer):
        dtype = jax.dtypes.canonicalize_dtype(array.dtype)
        if (lost := array[array != array.astype(dtype)]).size:
            raise ValueError(f"{name} holds {lost[0]}; it must fit in {dtype}, unless jax_enable_x64 is set")


@partial(jax.jit, static_argnums=0)
def attend(operation: Operation, arrays: Arrays) -> Arrays:
    arrays = _with_random_words(arrays)
    # This refuses bad input while tracing, on any platform.
    judge(operation.kind, operation.options, specs(arrays), operation.results)
    return bind(operation, _varying_alike(arrays))


def _with_random_words(arrays: Arrays) -> Arrays:
    """Replaces the JAX key in `rng_state` by four 32-bit words: dropout's seed and offset."""
    if "rng_state" not in arrays:
        return arrays
    try:
        key = key_of_own_shard(arrays["rng_state"], arrays)
        # Inside `shard_map`, shards with other data and the same key must not drop the same elements.
        for axis in _missing_axes(key, arrays):
            key = jax.random.fold_in(key, lax.axis_index(axis))
        return arrays | {"rng_state": jax.random.bits(key, (4,), jnp.uint32)}
    except (TypeError, ValueError) as error:
        raise TypeError(f"rng_state is {jax.typeof(arrays['rng_state'])}; it must be one JAX key") from error


def _varying_alike(arrays: Arrays) -> Arrays:
    """Inside `shard_map`, marks all arrays as varying along the same mesh axes.

    The transpose of that cast is a `psum`, which sums the gradient of an input that the shards share.
    """
    return {
        name: lax.pcast(array, _missing_axes(array, arrays), to="varying") for name, array in arrays.items()
    }


def _missing_axes(array: Array, arrays: Arrays) -> tuple[Any, ...]:
    """The axes of `shard_map` along which some of the arrays vary, but not this one."""
    own, *others = (jax.typeof(each).manual_axis_type.varying for each in (array, *arrays.values()))
    return tuple(sorted(frozenset().union(*others) - own, key=str))
