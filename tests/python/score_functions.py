"""Score functions, as the library's text and as PyTorch's operations.

Each of the latter gets the scores, their four indices, `load`, which reads `score_floats` once, and
`score_integers`.
"""

import math

import torch

BY_PLACE = (
    "score; batch; head; add 1 2; integer 1; add 3 4; to_real 5; divide 0 6; "
    "query; key; subtract 8 9; absolute 10; add 11 2; load_float 12; add 7 13"
)
GATED = "score; key; load_integer 1; load_float 2; multiply 0 3; tanh 4"
HIDING = "score; query; key; add 1 2; integer 3; remainder 3 4; real -inf; select 5 0 6"

SCORE_FUNCTIONS = {
    BY_PLACE: lambda x, b, h, i, j, load, integers: x / (b + h + 1) + load((i - j).abs() + h),
    GATED: lambda x, b, h, i, j, load, integers: (x * load(integers[j.clamp(max=len(integers) - 1)])).tanh(),
    HIDING: lambda x, b, h, i, j, load, integers: x.masked_fill((i + j) % 3 == 0, -math.inf),
}


def score_keywords(text):
    keywords = {"score_function": text}
    if "load_float" in text:
        keywords["score_floats"] = torch.randn(11)
    if "load_integer" in text:
        keywords["score_integers"] = torch.randint(-1, 13, (40,), dtype=torch.int32)
    return keywords


def block_keywords(batch, heads, queries, keys, masked=True):
    """Each row lists some of the blocks, and some of those have masks."""
    rows, columns = -(-queries // 128), -(-keys // 128)
    listed = torch.where(torch.rand(batch, heads, rows, columns) < 0.8, torch.arange(columns), columns)
    listed = listed.sort().values
    keywords = {"block_indices": listed.masked_fill(listed == columns, -1).int()}
    if masked:
        keywords["block_mask_indices"] = torch.randint(-1, 3, listed.shape, dtype=torch.int32)
        keywords["block_masks"] = torch.rand(3, 128, 128) < 0.7
    return keywords


def every_pattern(batch, heads, queries, keys):
    """A block-sparse mask, a relative bias, and a score function that reads every index."""
    keywords = block_keywords(batch, heads, queries, keys) | score_keywords(BY_PLACE)
    return keywords | {"relative_bias": torch.randn(heads, queries + keys - 1)}
