"""TransformerEngine's description of padded and packed sequences, and its translation to Regard's."""

from dataclasses import dataclass
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from regard.transformer_engine.jax._enums import AttnMaskType, QKVLayout

Pair = tuple[Array, Array]


@jax.tree_util.register_dataclass
@dataclass
class SequenceDescriptor:
    """Each field is a pair, for the queries and for the keys. In the methods one array serves as both."""

    seqlens: Pair | None = None
    seq_offsets: Pair | None = None
    segment_ids: Pair | None = None
    segment_pos: Pair | None = None

    @classmethod
    def from_seqlens(cls, seqlens: Array | Pair) -> Self:
        """Lengths [b], for the layouts that are not THD."""
        return cls(seqlens=_pair("seqlens", seqlens))

    @classmethod
    def from_seqlens_and_offsets(cls, seqlens: Array | Pair, seq_offsets: Array | Pair) -> Self:
        """For THD, the length [b, n] and the start [b, n + 1] of each segment in a row, and then -1."""
        return cls(seqlens=_pair("seqlens", seqlens), seq_offsets=_pair("seq_offsets", seq_offsets))

    @classmethod
    def from_segment_ids_and_pos(
        cls, segment_ids: Array | Pair, segment_pos: Array | Pair | None = None
    ) -> Self:
        """Ids [b, s], of which 0 is padding, and each token's position in its segment."""
        if segment_pos is None:
            raise ValueError("segment_pos is None; it must give each token's position in its segment")
        return cls(
            segment_ids=_pair("segment_ids", segment_ids), segment_pos=_pair("segment_pos", segment_pos)
        )


def _pair(name: str, value: Array | Pair) -> Pair:
    if not isinstance(value, tuple):
        return value, value
    if len(value) != 2:
        raise ValueError(
            f"{name} has {len(value)} arrays; it must be one array, or a pair for queries and keys"
        )
    return value


def visibility(
    sequences: SequenceDescriptor | Array | None,
    mask_type: AttnMaskType,
    layout: QKVLayout,
    sizes: tuple[int, int, int],
) -> dict[str, Any]:
    """The keywords of `regard.jax.attention` for the sequences, which count only with a padding type.

    `sizes` are the call's batch, queries and keys.
    """
    if not mask_type.is_padding():
        if layout.is_thd():
            raise ValueError(f"attn_mask_type is {mask_type.name}; {layout.name} needs a padding type")
        return {}
    if sequences is None:
        raise ValueError(f"sequence_descriptor is None; {mask_type.name} needs one")
    if not isinstance(sequences, SequenceDescriptor):
        if layout.is_thd():
            raise ValueError(f"sequence_descriptor is a mask; {layout.name} needs a SequenceDescriptor")
        return _from_mask(jnp.asarray(sequences), mask_type, sizes)
    if sequences.segment_ids is not None:
        # TransformerEngine uses the positions only here. Otherwise the segments' lengths place the diagonal.
        positions = sequences.segment_pos if layout.is_thd() and not mask_type.is_bottom_right() else None
        return _both("segment_ids", sequences.segment_ids) | _both("segment_pos", positions)
    if sequences.seqlens is None or (sequences.seq_offsets is not None) != layout.is_thd():
        needed = "seqlens and seq_offsets" if layout.is_thd() else "seqlens alone"
        raise ValueError(
            f"sequence_descriptor does not fit {layout.name}; it must have segment ids, or {needed}"
        )
    if sequences.seq_offsets is None:
        return _both("seqlens", sequences.seqlens)
    return _both("segment_ids", tuple(map(_segment_ids, sequences.seqlens, sequences.seq_offsets, sizes[1:])))


def _both(name: str, pair: tuple[Array, ...] | None) -> dict[str, Any]:
    return {} if pair is None else {f"{name}_q": pair[0], f"{name}_kv": pair[1]}


def _from_mask(hidden: Array, mask_type: AttnMaskType, sizes: tuple[int, int, int]) -> dict[str, Any]:
    """`hidden` is [b, 1, ..., sq, skv]. A bottom-right diagonal also needs lengths, which are read off it."""
    mask = (hidden == 0).reshape(len(hidden), -1, *hidden.shape[-2:])
    if not mask_type.is_bottom_right():
        return {"mask": mask}
    visible = jnp.broadcast_to(mask.any(1), sizes)  # an axis of size 1 is not a sequence of one token
    seen = visible.any(2), visible.any(1)
    lengths = tuple(lax.cummax(each.astype(jnp.int32), 1, reverse=True).sum(1) for each in seen)
    return {"mask": mask} | _both("seqlens", lengths)


def _segment_ids(lengths: Array, offsets: Array, tokens: int) -> Array:
    """Each token belongs to the last segment that starts before it, unless it lies beyond that one's end."""

    def in_row(lengths: Array, starts: Array) -> Array:
        ids = jnp.arange(1, len(lengths) + 1, dtype=jnp.int32)
        firsts = jnp.where((lengths > 0) & (starts >= 0), starts, tokens)
        latest = lax.cummax(jnp.zeros(tokens, jnp.int32).at[firsts].set(ids, mode="drop"))
        return jnp.where(jnp.arange(tokens) < (starts + lengths)[latest - 1], latest, 0)

    return jax.vmap(in_row)(lengths, offsets[:, : lengths.shape[1]])
