"""Seeded random masks, score functions and block lists. A function is source text, which a failure shows."""

import torch

from regard.flex_attention import BlockMask

_INTEGERS = (
    "({I} + {I})", "({I} - {I})", "({I} - {n})", "({n} * {I})", "({I} // {n})", "({I} % {n})", "(-{I})",
    "abs({I})", "({I} // -{n})", "({I} * {I})", "({I} ^ {I})", "({I} & {n})", "({I} >> 2)", "(~{I})",
    "{I}.clamp(-{n}, {n})", "torch.minimum({I}, {I})", "torch.where({T}, {I}, {I})", "{T}.int()",
    "torch.div({I}, {n}, rounding_mode='trunc')", "ids[b, {I} % 512 - 256]",
)  # fmt: skip
_TRUTHS = (
    "({T} & {T})",
    "({T} | {T})",
    "({T} ^ {T})",
    "(~{T})",
    "({T} == {T})",
    "torch.where({T}, {T}, {T})",
)
_COMPARISONS = (
    "({I} < {I})", "({I} >= {I})", "({I} == {I})", "({I} != {I})", "({I} <= {n})", "({n} > {I})",
    "({I}.float() * 0.25 > {I})",
)  # fmt: skip
# Each keeps its value and its derivative near 1, and is continuous in the reals.
_REALS = (
    "({R} + {R})", "({R} - {R})", "({R} + {R})", "({R} * {R}.tanh())", "({x} * {R})", "({R} / {x})", "(-{R})",
    "({x} - {R})", "torch.tanh({R})", "torch.sigmoid({R})", "{R}.sin()", "torch.erf({R})", "F.softplus({R})",
    "torch.log(1 + {R} ** 2)", "torch.exp(-{R}.square())", "({R}.pow(2) + 1).rsqrt()", "F.silu({R})",
    "F.gelu({R})", "({R} / (2 + {R}.cos()))", "torch.where({T}, {R}, {R})", "{R}.masked_fill({T}, {x})",
    "({I} % 5 / 4)", "table[h, {I} % 64 - 32]",
)  # fmt: skip
_LEAVES = {
    "I": ("i", "j", "i", "j", "(i - j)", "ids[b, i]", "ids[0, j]", "h", "b"),
    "R": (
        "s",
        "s",
        "s",
        "tokens[b, h, i]",
        "tokens[0, h, j]",
        "table[h, 3]",
        "table[1, (i - j) // 9]",
        "pairs[h, i, j]",
    ),
}


class _Grammar:
    def __init__(self, random, depth):
        self.random, self.depth = random, depth

    def __getitem__(self, kind):
        if kind in "nx":
            return self.random.choice((2, 3, 7, 32, 100, 128, 200) if kind == "n" else (0.5, -0.75, 1.25))
        return _Expression(self.random, kind, self.depth - 1)


class _Expression:
    """Each time that it is formatted, another."""

    def __init__(self, random, kind, depth):
        self.random, self.kind, self.depth = random, kind, depth

    def __format__(self, spec):
        stops = self.depth <= 0 or self.random.random() < 0.15
        if self.kind == "T":
            forms = _COMPARISONS if self.depth <= 2 or stops else _TRUTHS
        else:
            forms = _LEAVES[self.kind] if stops else {"I": _INTEGERS, "R": _REALS}[self.kind]
        return self.random.choice(forms).format_map(_Grammar(self.random, self.depth))


def _compiled(source, **names):
    print(source)
    return eval(source, {"torch": torch, "F": torch.nn.functional, **names})


def _ids(device):
    """Two rows of documents."""
    return (torch.rand(2, 512) < 0.01).cumsum(1).int().to(device)


def random_mask(random, device):
    """For up to 2 batch entries and 512 tokens."""
    return _compiled(f"lambda b, h, i, j: {_Expression(random, 'T', random.randint(1, 4))}", ids=_ids(device))


def random_score(random, device):
    """For up to 2 batch entries, 4 heads and 288 tokens; and the tensors that it takes last."""
    terms = [f"{_Expression(random, 'R', random.randint(0, 3))}" for _ in range(random.randint(1, 2))]
    source = (
        f"lambda s, b, h, i, j, tokens, table, pairs: {' + '.join(['s', *terms][random.random() < 0.3 :])}"
    )
    tensors = [torch.randn(shape).to(device) for shape in ((2, 4, 288), (4, 64), (4, 288, 288))]
    return _compiled(source, ids=_ids(device)), tensors


def random_lists(random, device, shape, mask_mod):
    """Unsorted, with junk past each count, and with no regard for `mask_mod`."""
    batch, heads, *lengths = shape
    block_size = tuple(random.choice((128, 128, 128, 64, 256, 48, 200)) for _ in lengths)
    rows, columns = (-(-length // size) for length, size in zip(lengths, block_size, strict=True))
    leading = (random.choice((1, batch)), random.choice((1, heads)), rows)
    states = torch.randint(random.choice((2, 3)), (*leading, columns))
    lists = []
    for state in (1, 2) if (states == 2).any() else (1,):
        counts = (states == state).sum(-1)
        order = ((states == state) + torch.rand(states.shape) / 2).argsort(descending=True)
        order = order.masked_fill(torch.arange(columns) >= counts[..., None], random.choice((0, -1, 999)))
        lists += [counts.int().to(device), order.int().to(device)]
    return BlockMask.from_kv_blocks(
        *lists, BLOCK_SIZE=block_size, mask_mod=mask_mod, seq_lengths=tuple(lengths)
    )
