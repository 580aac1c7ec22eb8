"""Unfused attention in plain PyTorch, written from the contract. It shares no code with the library.

Every call is first spread out to [batch, heads, tokens, dim]. All steps are differentiable, so autograd
gives the gradients, and gathers any quantity of that form back into the form of an input.
"""

import math
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from score_functions import SCORE_FUNCTIONS

from regard.torch import dropout_mask

HUGE_BIAS = 2**14  # from here on it matters that the contract adds a bias in float32


def unfused(q, k, v, *, dtype=torch.float64, layout="bshd", **options):
    """`out`, `lse` and the steps between. In any type but float64, each matrix is rounded to `dtype`."""
    given = _Options(options)
    exact = dtype == torch.float64
    wide = torch.float64 if exact else torch.float32

    def rounded(x):
        return x.to(dtype).to(wide)

    queries = _Side(q, layout, given.cu_seqlens_q, given.seqlens_q)
    keys = _Side(k, layout, given.cu_seqlens_kv, given.seqlens_kv, given.page_table)
    s = SimpleNamespace(q=_descaled(queries.spread(q.to(wide)), given.q_descale), queries=queries)
    batch, heads, rows, dim = s.q.shape
    s.k, s.v = (keys.spread(t.to(wide)) for t in (k, v))
    s.k, s.v = _descaled(s.k, given.k_descale), _descaled(s.v, given.v_descale)
    s.k, s.v = (t.repeat_interleave(heads // t.shape[1], 1) for t in (s.k, s.v))
    shape = (batch, heads, rows, s.k.shape[2])

    s.scale = dim**-0.5 if given.scale is None else given.scale
    visible, distance = _visibility(queries, keys, given)
    dots = s.q @ s.k.mT
    too_large = (visible & ((s.scale * dots).abs() >= 0.5 / torch.finfo(dtype).eps)).any(-1, keepdim=True)

    def rounded_scores(x):
        """Where the type would round the differences between a row's scores away, they stay wide."""
        return torch.where(too_large, x, rounded(x))

    s.products = s.scores = rounded_scores(rounded_scores(dots) * s.scale)
    if given.score_function:
        s.scores = rounded_scores(_apply(SCORE_FUNCTIONS[given.score_function], s, given))
    if given.softcap:
        s.scores = rounded_scores(given.softcap * torch.tanh(s.scores / given.softcap))
    visible = visible & (s.scores != -math.inf)
    s.scores = s.scores.masked_fill(s.scores == -math.inf, 0)

    s.bias = s.penalty = torch.zeros(shape, dtype=wide)
    s.relative_bias = _relative(given.relative_bias, len(q) if layout == "thd" else rows, shape).to(wide)
    if given.bias is not None:
        s.bias = _per_score(given.bias.to(wide), shape)
    if given.alibi_slopes is not None:
        s.penalty = given.alibi_slopes.to(wide)[..., None, None] * distance.abs()
    if given.mask is not None:
        visible = visible & _per_score(given.mask, shape)
    if given.block_indices is not None:
        visible = visible & _listed(given, shape)
    s.visible = visible & (s.bias != -math.inf)
    x = s.scores + s.bias.masked_fill(~s.visible, 0) + s.relative_bias - s.penalty
    x = x + torch.where(s.bias.abs() >= HUGE_BIAS, x.float() - x, 0).detach()
    s.x = x.masked_fill(~s.visible, -math.inf)

    sinks = torch.full((heads,), -math.inf) if given.sinks is None else given.sinks
    padding = queries.segments(given.segment_ids_q)[0] == 0
    s.sinks = sinks.to(wide)[:, None, None].masked_fill(padding[:, None, :, None], -math.inf)
    weights, lse = _softmax(torch.cat([s.x, s.sinks], -1))
    s.weights, s.sink_weights = weights[..., :-1], weights[..., -1:]
    s.kept = rounded(s.weights)
    if p := given.dropout_p:
        s.kept = rounded(s.kept * dropout_mask(shape, p, given.rng_state) * (1 / (1 - p) if p < 1 else 0))
    s.spread_out = rounded(s.kept @ s.v)
    s.out, s.lse = queries.gather(s.spread_out), queries.gather_rows(lse, -math.inf)
    return s


class _Options(dict):
    __getattr__ = dict.get


class _Side:
    """Where the tokens of each sequence lie."""

    def __init__(self, tensor, layout, offsets, lengths, pages=None):
        self.layout, self.pages, self.starts = layout, pages, None
        if pages is not None:
            room = pages.shape[1] * tensor.shape[1]
        elif layout == "thd":
            self.starts, self.tokens = offsets[:-1].long(), len(tensor)
            lengths = offsets.diff() if lengths is None else lengths
            room = int(lengths.max())
        else:
            room = tensor.shape[layout.index("s")]
            lengths = torch.full((tensor.shape[layout.index("b")],), room) if lengths is None else lengths
        self.real = torch.arange(room) < lengths[:, None]

    def _packed_rows(self):
        return torch.where(self.real, self.starts[:, None] + torch.arange(self.real.shape[1]), self.tokens)

    def spread(self, tensor):
        if self.pages is not None:
            bshd = tensor[self.pages.long().clamp(0, len(tensor) - 1)].flatten(1, 2)
        elif self.layout == "thd":
            bshd = F.pad(tensor, (0, 0, 0, 0, 0, 1))[self._packed_rows()]
        else:
            bshd = torch.einsum(f"{self.layout}->bshd", tensor)
        return bshd.masked_fill(~self.real[..., None, None], 0).transpose(1, 2)

    def gather(self, bhsd, fill=0.0):
        if self.layout != "thd":
            return torch.einsum(f"bhsd->{self.layout}", bhsd)
        packed = bhsd.new_full((self.tokens, bhsd.shape[1], bhsd.shape[3]), fill)
        return packed.index_put((self._packed_rows()[self.real],), bhsd.transpose(1, 2)[self.real])

    def gather_rows(self, bhs1, fill=0.0):
        """Into the shape of lse."""
        return self.gather(bhs1, fill)[..., 0].T if self.layout == "thd" else bhs1[..., 0]

    def spread_rows(self, rows):
        return self.spread(rows.T[..., None]) if self.layout == "thd" else rows[..., None]

    def segments(self, ids):
        """Each token's id, which is 0 for padding, and its place in its segment."""
        ids = self.real * (1 if ids is None else ids[:, : self.real.shape[1]])
        return ids, (ids[:, :, None] == ids[:, None]).tril(-1).sum(-1)


def _visibility(queries, keys, given):
    """Who sees whom by lengths, segments and position, and how far each key lies from the diagonal."""
    (ids_q, i), (ids_k, j) = queries.segments(given.segment_ids_q), keys.segments(given.segment_ids_kv)
    visible = (ids_q[:, :, None] == ids_k[:, None]) & (ids_q[:, :, None] != 0)
    if given.segment_pos_q is not None:
        i, j = given.segment_pos_q[:, : i.shape[1]], given.segment_pos_kv[:, : j.shape[1]]
    elif given.align != "top_left":
        i = i + visible.sum(-1) - (ids_q[:, :, None] == ids_q[:, None]).sum(-1)
    distance = j[:, None] - i[:, :, None]
    left, right = given.window or (None, None)
    if given.causal:
        visible = visible & (distance <= 0)
    if left is not None:
        visible = visible & (distance >= -left)
    if right is not None:
        visible = visible & (distance <= right)
    return visible[:, None], distance[:, None]


def _descaled(bhsd, descale):
    """Query heads share their key-value head's."""
    if descale is None:
        return bhsd
    descale = torch.atleast_2d(descale)
    return bhsd * descale.repeat_interleave(bhsd.shape[1] // descale.shape[1], 1)[..., None, None]


def _relative(table, queries, shape):
    if table is None:
        return torch.zeros(())
    table, places = (
        table[(None,) * (3 - table.dim())],
        torch.arange(shape[3]) - torch.arange(shape[2])[:, None],
    )
    return table[..., (places + queries - 1).clamp(max=table.shape[2] - 1)].expand(shape)


def _apply(function, s, given):
    def load(index):
        table = given.score_floats.to(s.products.dtype)
        s.score_floats = table[index.clamp(0, len(table) - 1)].expand(s.products.shape)
        return s.score_floats

    indices = torch.meshgrid(*map(torch.arange, s.products.shape), indexing="ij")
    return function(s.products, *indices, load, given.score_integers)


def _listed(given, shape):
    """What a block-sparse mask shows."""
    batch, heads, rows, _ = given.block_indices.shape
    shown = torch.zeros(
        batch, heads, 128 * rows, shape[3] + 128 * (given.block_indices.max() + 2), dtype=bool
    )
    for place in (given.block_indices >= 0).nonzero().tolist():
        b, h, row, _ = place = tuple(place)
        column, mask = (
            given.block_indices[place],
            -1 if given.block_masks is None else given.block_mask_indices[place],
        )
        block = shown[b, h, 128 * row : 128 * (row + 1), 128 * column : 128 * (column + 1)]
        block[:] = True if mask < 0 else given.block_masks[mask]
    return _per_score(shown, shape)


def _per_score(tensor, shape):
    """A packed call's bias or mask may be larger than its longest sequence."""
    return tensor[(None,) * (4 - tensor.dim())][..., : shape[2], : shape[3]].expand(shape)


def _softmax(x):
    peak = x.detach().amax(-1, keepdim=True)
    empty = peak == -math.inf
    peak = peak.masked_fill(empty, 0)
    terms = (x - peak).exp()
    total = terms.sum(-1, keepdim=True).masked_fill(empty, 1)
    return terms / total, (peak + total.log()).masked_fill(empty, -math.inf)
