"""Seeded calls of TransformerEngine's PyTorch module, on one device or on each rank of a group.

Each is drawn as a padded batch, whose mask and bias are written out here by TransformerEngine's documented
rules. The float64 oracle gets only those, and the module gets only TransformerEngine's arguments.
"""

import math
import random
from functools import cache

import torch
import torch.distributed as dist
import torch.nn.functional as F
from accuracy import assert_accurate
from oracle import unfused
from support import FLOATS, assert_same

from regard.torch._dropout import draw_rng_state
from regard.transformer_engine.pytorch import DotProductAttention

BATCH, HEADS = 3, 6
DEFAULT_SLOPES = [1 / 4, 1 / 16, 1 / 64, 1 / 256, 1 / 2, 1 / 8]
PLAIN = ("no_mask", "causal", "causal_bottom_right", "arbitrary")
PADDED = ("padding", "padding_causal", "padding_causal_bottom_right")
# A format, a mask type, and how the padding is given.
FORMS = [
    *((layout, kind, None) for layout in ("sbhd", "bshd") for kind in PLAIN),
    *((layout, kind, by) for layout in ("sbhd", "bshd") for kind in PADDED for by in ("sums", "mask")),
    *(("thd", kind, by) for kind in PADDED for by in ("sums", "slots")),
]
BIASES = (None, "alibi", "default alibi", "bhss", "1hss", "b1ss", "11ss", "111s")


class Case:
    """The seed's remainder picks the form, and the rest is drawn."""

    def __init__(self, seed, ranks=1, trades_heads=False):
        torch.manual_seed(seed)
        self.random, self.ranks = random.Random(seed), ranks
        pick = self.random.choice
        self.layout, self.kind, self.by = FORMS[seed % len(FORMS)]
        self.cross = ranks == 1 and pick((False, True))
        self.sizes = (pick((1, 9, 70)), pick((5, 37))) if self.cross else (pick((24, 40)),) * 2
        self.dtype, self.dims, self.kv_heads = pick(FLOATS), pick(((16, 16), (64, 32))), pick((1, 2, 3, 6))
        self.scale, self.tp_size = pick((None, 0.5)), pick((1, 2))  # powers of two scale a bias exactly
        self.softmax = pick(("vanilla", "off-by-one", "learnable"))
        self.window = pick((None, (3, 0), (0, 0) if "causal" in self.kind else (5, 2)))
        self.diagonal = pick((None, False, True))
        takes_bias = ranks == 1 or not (self.by or trades_heads)
        self.bias = pick(BIASES if takes_bias else BIASES[:3])
        self.before_scale = pick((False, True))
        self.dropout = pick((0.0, 0.0, 0.25)) if ranks == 1 or not self.by else 0.0
        queries = self._real_tokens(self.sizes[0])
        self.real = queries, self._real_tokens(self.sizes[1]) if self.cross else queries

    def _real_tokens(self, size):
        step = 2 * self.ranks if self.ranks > 1 and (self.layout, self.by) == ("thd", "sums") else 1
        lengths = [self.random.randrange(0, size + 1, step) if self.by else size for _ in range(BATCH - 1)]
        real = torch.arange(size) < torch.tensor([size, *lengths])[:, None]
        return real.flip(1) if self.by == "mask" and self.random.random() < 0.5 else real

    def distance(self):
        """How far each key lies to the right of each query's diagonal."""
        i, j = (real.cumsum(1) for real in self.real)
        if "bottom_right" in self.kind or ("causal" not in self.kind and self.diagonal is not False):
            i, j = i - i[:, -1:], j - j[:, -1:]
        return j[:, None, None, :] - i[:, None, :, None]

    def visible(self):
        distance, (left, right) = self.distance(), self.window or (math.inf, math.inf)
        near = (distance >= -left) & (distance <= (0 if "causal" in self.kind else right))
        return near & self.real[0][:, None, :, None] & self.real[1][:, None, None, :]

    def own(self, places, rank):
        """A rank's part of one sequence."""
        if self.ranks == 1:
            return places
        chunks = places.tensor_split(2 * self.ranks, -1)
        return torch.cat([chunks[rank], chunks[-1 - rank]], -1)

    def tokens(self, side, rank):
        """Each of the module's tokens as an index into the flat batch, or -1, and the keywords for them."""
        real, name = self.real[side], ("cu_seqlens_q", "cu_seqlens_kv")[side]
        places = torch.arange(real.numel()).view(real.shape).masked_fill(~real, -1)
        keywords = {name: _sums(real.sum(1))} if self.by in ("sums", "slots") else {}
        if self.layout != "thd":
            return torch.einsum(f"bs->{self.layout[:2]}", self.own(places, rank)), keywords
        slots = [row[row >= 0] for row in places]
        if self.by == "slots":
            slots = [F.pad(row, (0, -len(row) % 8), value=-1) for row in slots]
            keywords[f"{name}_padded"] = _sums(torch.tensor([len(slot) for slot in slots]))
        return F.pad(torch.cat([self.own(slot, rank) for slot in slots]), (0, 2), value=-1), keywords

    def module(self):
        """With what is left for `forward`, which overrides the constructor."""
        either = {"qkv_format": self.layout, "attn_mask_type": self.kind, "window_size": self.window}
        either["bottom_right_diagonal"] = self.diagonal
        late = {name: either.pop(name) for name in list(either) if name != "window_size" and self._late()}
        if "attn_mask_type" in late or self._late():
            late["window_size"] = either.pop("window_size")
        return DotProductAttention(
            HEADS * self.tp_size,
            self.dims,
            self.kv_heads * self.tp_size,
            self.dropout,
            tp_size=self.tp_size,
            attention_type="cross" if self.cross else "self",
            softmax_scale=self.scale,
            softmax_type=self.softmax,
            return_max_logit=True,
            **either,
        ), late

    def _late(self):
        return self.random.random() < 0.5


def _sums(lengths):
    return F.pad(lengths.cumsum(0), (1, 0)).int()


def _score_terms(case, call, rows):
    """Adds the mask and the bias to the oracle's call. Gives the module's keywords and the bias's leaf."""
    keywords, leaf = {}, None
    if case.by == "mask":
        hidden = tuple(~real[:, None, None] for real in case.real)
        keywords["attention_mask"] = hidden if case.cross else hidden[0]
    elif case.kind == "arbitrary" or (not case.by and case.random.random() < 0.3):
        hidden = torch.rand(BATCH, case.random.choice((1, HEADS)), *case.sizes) < 0.3
        keywords["attention_mask"], call["mask"] = hidden[:, :, rows], call["mask"] & ~hidden
    if case.bias in ("alibi", "default alibi"):
        slopes = torch.tensor(DEFAULT_SLOPES)
        if case.bias == "alibi":
            slopes = keywords["alibi_slopes"] = torch.rand(case.random.choice(((HEADS,), (BATCH, HEADS))))
        keywords["core_attention_bias_type"] = "alibi"
        call["bias"] = -slopes[..., None, None] * case.distance().abs()
    elif case.bias:
        whole = (BATCH, HEADS, *case.sizes)
        shape = [1 if axis == "1" else size for axis, size in zip(case.bias, whole, strict=True)]
        call["bias"] = torch.randn(shape).to(case.dtype if case.ranks == 1 else torch.float32)
        leaf = call["bias"].clone().requires_grad_()
        given = leaf / call["scale"] if case.before_scale else leaf
        keywords["core_attention_bias"] = given if shape[2] == 1 else given[:, :, rows]
        keywords["core_attention_bias_type"] = "pre_scale_bias" if case.before_scale else "post_scale_bias"
    return keywords, leaf


def _moved(value, device):
    if isinstance(value, tuple):
        return tuple(_moved(part, device) for part in value)
    return value.to(device) if torch.is_tensor(value) else value


@cache
def _two_by_two():
    """Neighbours trade heads, and every other rank is in a ring."""
    layouts = ([[0, 1], [2, 3]], [[0, 2], [1, 3]])
    return [dist.new_subgroups_by_enumeration(layout)[0] for layout in layouts]


def matches_the_oracle(group, seed, device="cpu", comm_type=None):
    rank, ranks = (dist.get_rank(group), dist.get_world_size(group)) if comm_type else (0, 1)
    case = Case(seed, ranks, "a2a" in (comm_type or ""))
    (queries, keys), (dim, dim_v), kv_heads = case.sizes, case.dims, case.kv_heads
    shapes = {"q": (queries, HEADS, dim), "k": (keys, kv_heads, dim), "v": (keys, kv_heads, dim_v)}
    call = {name: torch.randn(BATCH, *shape).to(case.dtype) for name, shape in shapes.items()}
    leaves = {name: tensor.clone().requires_grad_() for name, tensor in call.items()}
    call |= {"mask": case.visible(), "scale": case.scale or dim**-0.5}
    terms, bias = _score_terms(case, call, case.own(torch.arange(queries), rank))
    leaves |= {} if bias is None else {"bias": bias}
    dout = torch.randn(BATCH, queries, HEADS, dim_v).to(case.dtype)

    module, late = case.module()
    if comm_type:
        groups = _two_by_two() if "+" in comm_type else group or dist.group.WORLD
        module.set_context_parallel_group(groups, None, None, comm_type)
    if case.softmax != "vanilla":
        call["sinks"] = torch.randn(HEADS) if case.softmax == "learnable" else torch.zeros(HEADS)
    if case.softmax == "learnable":
        module.load_state_dict({"softmax_offset": call["sinks"]})
    if case.dropout:
        torch.manual_seed(seed)
        call |= {"dropout_p": case.dropout, "rng_state": draw_rng_state(torch.device(device))}
        torch.manual_seed(seed)

    (own_q, keywords_q), (own_kv, keywords_kv) = case.tokens(0, rank), case.tokens(1, rank)
    inputs = [  # padding is NaN, since it must never be read
        F.pad(leaves[name].flatten(0, 1), (0, 0, 0, 0, 0, 1), value=math.nan)[own].to(device)
        for name, own in zip("qkv", (own_q, own_kv, own_kv), strict=True)
    ]
    keywords = {name: _moved(value, device) for name, value in (terms | keywords_q | keywords_kv).items()}
    out, largest = module.to(device)(*inputs, **keywords, **late)
    assert (out.shape, out.is_contiguous()) == ((*own_q.shape, HEADS * dim_v), True)
    out, real = out.cpu().unflatten(-1, (HEADS, dim_v)), own_q >= 0
    assert not out[~real].any()
    out = torch.zeros_like(dout).flatten(0, 1).index_put((own_q[real],), out[real]).view_as(dout)
    out.backward(dout)

    results = {"out": out.detach()} | {f"d{name}": leaf.grad for name, leaf in leaves.items()}
    for result in results.values() if comm_type else ():
        dist.all_reduce(result, group=group)
    if rank != seed % ranks:
        return
    if case.softmax == "learnable":
        results["dsinks"] = module.softmax_offset.grad
    assert_accurate(results, call, dout)
    scores = unfused(**{name: _moved(value, "cpu") for name, value in call.items()}).x
    assert not largest.requires_grad
    torch.testing.assert_close(largest.cpu(), scores.amax((0, 2, 3)).float(), rtol=1e-5, atol=1e-5)


def packed_dropout(group, comm_type):
    """With v the identity, out shows this rank's rows of the mask. The ranks' generators differ."""
    rank, sums = dist.get_rank(group), torch.tensor([0, 32], dtype=torch.int32)
    own = Case(0, 2).own(torch.arange(32), rank)
    v = torch.eye(32)[own, None].repeat(1, 2, 1).requires_grad_()
    module = DotProductAttention(2, 32, None, 0.5, "thd", "padding", cp_group=group, cp_comm_type=comm_type)
    torch.manual_seed(rank)
    out = module(torch.zeros_like(v), torch.zeros_like(v), v, cu_seqlens_q=sums, cu_seqlens_kv=sums)
    out.sum().backward()
    weights = out.detach().view(16, 2, 32)
    received = weights.sum(0)
    dist.all_reduce(received, group=group)
    assert_same(v.grad[..., 0], received.T[own])
    return (weights != 0).flatten(0, 1).tolist()


def refusal(group, comm_type, keywords):
    module = DotProductAttention(3, 8, qkv_format="bshd", cp_group=group, cp_comm_type=comm_type)
    shape = (4, 3, 8) if keywords.get("qkv_format") == "thd" else (1, 4, 3, 8)
    try:
        module(**dict.fromkeys(("query_layer", "key_layer", "value_layer"), torch.zeros(shape)) | keywords)
    except (ValueError, RuntimeError) as error:
        return str(error)
    return "no error"
