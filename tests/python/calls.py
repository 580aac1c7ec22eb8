"""A Hypothesis strategy for the arguments of `attention`, over all that is legal."""

import math

import torch
from hypothesis import strategies as st
from score_functions import SCORE_FUNCTIONS, block_keywords, score_keywords
from support import FLOATS


@st.composite
def calls(draw, device, patterns=False):
    """With `patterns`, they may have a block-sparse mask, a relative bias and a score function."""
    torch.manual_seed(draw(st.integers(0, 2**32)))
    return _Call(_CallBuilder(draw, device).build(patterns))


class _Call(dict):
    def _repr_pretty_(self, printer, cycle):
        """How Hypothesis shows a failing call."""
        for name, value in self.items():
            if torch.is_tensor(value) and value.numel() > 8:
                value = (
                    f"{value.dtype} {list(value.shape)}, strides {value.stride()} + {value.storage_offset()}"
                )
            printer.text(f"\n  {name}: {value}")


class _CallBuilder:
    def __init__(self, draw, device):
        self.draw, self.device, self.call = draw, device, {}
        self.dtype = self.one_of(*FLOATS)
        self.batch, self.kv_heads = self.one_of(2, 1, 3), self.one_of(2, 1)
        self.heads = self.kv_heads * self.one_of(1, 2, 3)
        self.queries, self.keys = (self.one_of(17, 1, 5, 33, 64, 70, 131) for _ in range(2))

    def one_of(self, *choices):
        return self.draw(st.sampled_from(choices))

    def sometimes(self):
        return self.one_of(False, False, True)

    def build(self, patterns):
        self.add_tokens()
        self.add_positions()
        self.add_score_terms()
        if self.sometimes():
            self.add_segments()
        if self.sometimes():
            self.call["dropout_p"] = self.one_of(0.1, 0.5, 1.0)
            self.call["rng_state"] = torch.randint(-(2**63), 2**63 - 1, (2,)).to(self.device)
        if patterns:
            self.add_patterns()
        return self.call | {"deterministic": self.sometimes()}

    def stored(self, tensor):
        """On the device, and sometimes permuted in memory, spaced out or unaligned."""
        if tensor.dim() == 0 or not self.sometimes():
            return tensor.to(self.device)
        order = self.draw(st.permutations(range(tensor.dim())))
        step, offset = self.one_of(1, 2), self.one_of(0, 1, 3)
        buffer = tensor.new_zeros(offset + step * tensor.numel(), device=self.device)
        view = buffer[offset::step].view([tensor.shape[axis] for axis in order])
        return view.movedim(tuple(range(tensor.dim())), tuple(order)).copy_(tensor)

    def indices(self, tensor):
        return self.stored(tensor.to(self.one_of(torch.int32, torch.int64)))

    def lengths(self, room):
        return torch.tensor([self.one_of(room, room // 2, room - 1, 1, 0) for _ in range(self.batch)])

    def add_tokens(self):
        layout = self.call["layout"] = self.one_of("bshd", "bhsd", "sbhd", "thd")
        dim = self.one_of(16, 64, 7, 32, 72, 128)
        dim_v = self.one_of(dim, dim, 24)
        self.add_side(layout, "q", self.queries, self.heads, {"q": dim})
        if self.one_of(False, False, False, False, True):
            self.add_pages({"k": dim, "v": dim_v})
        else:
            self.add_side(layout, "kv", self.keys, self.kv_heads, {"k": dim, "v": dim_v})

    def add_side(self, layout, side, room, heads, dims):
        """What lies beyond a length is NaN."""
        sizes, rooms = {"b": self.batch, "s": room, "h": heads}, torch.full((self.batch,), room)
        if layout == "thd":
            rooms = self.lengths(room)
            self.call[f"cu_seqlens_{side}"] = self.indices(torch.cat([torch.tensor([0]), rooms.cumsum(0)]))
            self.call[f"max_seqlen_{side}"] = self.one_of(None, room, 1)
        lengths = rooms
        if self.sometimes():
            lengths = rooms.minimum(self.lengths(room))
            self.call[f"seqlens_{side}"] = self.indices(lengths)
        places, uncovered = torch.arange(room), self.one_of(0, 2)
        uncovered += int(rooms.sum()) + uncovered == room  # or a mask would seem to span the packed tokens
        for name, dim in dims.items():
            tensor = torch.randn(*sizes.values(), dim)
            tensor[places >= lengths[:, None]] = math.nan
            if layout == "thd":
                tensor = torch.cat(
                    [tensor[places < rooms[:, None]], torch.full((uncovered, heads, dim), math.nan)]
                )
            else:
                tensor = torch.einsum(f"bshd->{layout}", tensor).contiguous()
            self.call[name] = self.stored(tensor.to(self.dtype))

    def add_pages(self, dims):
        page_size = self.one_of(16, 1, 5)
        pages = -(-self.keys // page_size)
        self.keys = pages * page_size
        table = torch.randperm(self.batch * pages).view(self.batch, pages)
        self.call["page_table"] = self.indices(table)
        self.call["seqlens_kv"] = self.indices(self.lengths(self.keys))
        for name, dim in dims.items():
            self.call[name] = self.stored(
                torch.randn(table.numel(), page_size, self.kv_heads, dim).to(self.dtype)
            )

    def add_positions(self):
        self.call["align"] = self.one_of("bottom_right", "top_left")
        self.call["causal"] = self.one_of(False, True)
        if self.sometimes():
            self.call["window"] = tuple(self.one_of(3, None, 0, 40) for _ in range(2))
        if self.sometimes():
            shape = self.one_of((self.heads,), (self.batch, self.heads))
            self.call["alibi_slopes"] = self.stored(torch.rand(shape) / 4)

    def broadcast_shape(self):
        shape = [self.one_of(size, size, 1) for size in (self.batch, self.heads, self.queries, self.keys)]
        return shape[self.one_of(0, 0, 1, 2) :]

    def add_score_terms(self):
        if self.sometimes():
            self.call["scale"] = self.one_of(0.3, -0.2, 0.0)
        if self.sometimes():
            self.call["softcap"] = self.one_of(2.0, 30.0)
        if self.sometimes():
            self.call["sinks"] = self.stored(
                torch.randn(self.heads).to(self.one_of(torch.float32, self.dtype))
            )
        if self.sometimes():
            self.call["mask"] = self.stored(torch.rand(self.broadcast_shape()) < 0.7)
        if self.sometimes():
            bias = torch.randn(self.broadcast_shape())
            bias[torch.rand_like(bias) < self.one_of(0, 0.2)] = -math.inf
            self.call["bias"] = self.stored(bias.to(self.one_of(self.dtype, torch.float32)))

    def add_patterns(self):
        leading, added = [self.one_of(size, 1) for size in (self.batch, self.heads)], {}
        if self.one_of(True, False):
            added |= block_keywords(*leading, self.queries, self.keys, masked=self.one_of(True, False))
        if self.one_of(True, False):
            packed = self.call["layout"] == "thd"
            queries = len(self.call["q"]) if packed else self.queries
            keys = len(self.call["k"]) if packed and "page_table" not in self.call else self.keys
            added["relative_bias"] = torch.randn(*leading[self.one_of(0, 1, 2) :], max(queries + keys - 1, 0))
        if self.one_of(True, False):
            added |= score_keywords(self.one_of(*SCORE_FUNCTIONS))
        self.call |= {name: self.stored(x) if torch.is_tensor(x) else x for name, x in added.items()}

    def add_segments(self):
        positioned = self.sometimes()
        for side, tokens in (("q", self.queries), ("kv", self.keys)):
            ids = torch.randint(0, 4, (self.batch, tokens))
            self.call[f"segment_ids_{side}"] = self.indices(ids if positioned else ids.sort().values)
            if positioned:
                self.call[f"segment_pos_{side}"] = self.indices(torch.randint(0, 20, ids.shape))
