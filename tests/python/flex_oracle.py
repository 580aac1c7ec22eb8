"""FlexAttention unfused and in float64, with each function called on whole grids of indices."""

import itertools
import math

import torch

from regard.flex_attention import AuxRequest, flex_attention

# Of each result's largest magnitude. These tests look for a wrong pattern; others hold the kernels' rounding.
_TOLERANCE = {torch.float32: 5e-5, torch.bfloat16: 2.5e-2}


def inputs(device, dtype=torch.float32, *, batch=2, heads=2, kv_heads=None, queries=150, keys=None, dim=16):
    kv = (batch, kv_heads or heads, queries if keys is None else keys, dim)
    return [torch.randn(shape).to(device, dtype) for shape in ((batch, heads, queries, dim), kv, kv)]


def indices(shape, device):
    return torch.meshgrid(*(torch.arange(size, device=device) for size in shape), indexing="ij")


def visible(block_mask, shape):
    """As PyTorch's kernels have it: full blocks, and what `mask_mod` shows of the partial ones."""
    device = block_mask.kv_indices.device
    b, h, i, j = indices(shape, device)
    rows, columns = i // block_mask.BLOCK_SIZE[0], j // block_mask.BLOCK_SIZE[1]

    def listed(counts, blocks):
        grid = torch.zeros(*counts.shape, int(columns.max()) + 1, dtype=torch.bool)
        for row in itertools.product(*map(range, counts.shape)):
            grid[row][blocks[row][: counts[row]].cpu().long()] = True
        return grid.to(device)[b % len(grid), h % grid.shape[1], rows, columns]

    shown = listed(block_mask.kv_num_blocks, block_mask.kv_indices) & block_mask.mask_mod(b, h, i, j)
    if block_mask.full_kv_indices is not None:
        shown |= listed(block_mask.full_kv_num_blocks, block_mask.full_kv_indices)
    return shown


def unfused(q, k, v, score_mod=None, block_mask=None, scale=None):
    """out, lse and max_scores."""
    k, v = (tensor.repeat_interleave(q.shape[1] // k.shape[1], 1) for tensor in (k, v))
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if score_mod is not None:
        scores = score_mod(scores, *indices(scores.shape, q.device)) + 0 * scores
    if block_mask is not None:
        scores = scores.masked_fill(~visible(block_mask, scores.shape), -math.inf)
    empty = (scores == -math.inf).all(-1)
    safe = scores.masked_fill(empty[..., None], 0)
    out = (safe.softmax(-1) @ v).masked_fill(empty[..., None], 0)
    return out, safe.logsumexp(-1).masked_fill(empty, -math.inf), scores.amax(-1).detach()


def check(qkv, score_mod=None, block_mask=None, captured=(), function=flex_attention, **options):
    """Holds results and gradients to the oracle's. `score_mod` takes the `captured` tensors last."""
    leaves = [tensor.detach().requires_grad_(tensor.is_floating_point()) for tensor in (*qkv, *captured)]
    wide = [t.detach().double().requires_grad_() if t.is_floating_point() else t for t in leaves]

    def bound(tensors):
        return score_mod and (lambda s, b, h, i, j: score_mod(s, b, h, i, j, *tensors[3:]))

    everything = {"enable_gqa": True, "return_aux": AuxRequest(lse=True, max_scores=True)}
    out, aux = function(*leaves[:3], bound(leaves), block_mask, **everything, **options)
    expected = unfused(*wide[:3], bound(wide), block_mask, **options)
    assert (out.dtype, aux.lse.dtype, aux.max_scores.requires_grad) == (qkv[0].dtype, torch.float32, False)
    seeds = torch.randn_like(out), torch.randn_like(aux.lse)
    gradients = (
        torch.autograd.grad(
            results[:2], [t for t in tensors if t.requires_grad], seeds, materialize_grads=True
        )
        for results, tensors in (((out, *aux), leaves), (expected, wide))
    )
    names = (
        "out",
        "lse",
        "max_scores",
        "dq",
        "dk",
        "dv",
        *(f"captured gradient {n}" for n in range(len(captured))),
    )
    for name, actual, right in zip(
        names, (out, *aux, *next(gradients)), (*expected, *next(gradients)), strict=False
    ):
        assert_close(actual, right, qkv[0].dtype, name)


def assert_close(actual, expected, dtype=torch.float32, name="out"):
    largest = max(float(expected.detach().nan_to_num(0, 0, 0).abs().max()), 1)
    torch.testing.assert_close(
        actual.double(),
        expected.double(),
        rtol=0,
        atol=_TOLERANCE[dtype] * largest,
        msg=lambda m: f"{name}: {m}",
    )


def arguments_of(monkeypatch, *arguments, **keywords):
    """The options and tensors that a call gives to `attention`, where they are not the defaults."""
    from regard._arguments import DEFAULTS
    from regard.flex_attention import _attention

    seen, attend = {}, _attention.attend

    def spy(options, tensors, *rest):
        seen.update(
            {name: value for name, value in options.items() if value not in (DEFAULTS[name], None)} | tensors
        )
        return attend(options, tensors, *rest)

    with monkeypatch.context() as patch:
        patch.setattr(_attention, "attend", spy)
        flex_attention(*arguments, **keywords)
    return {name: value for name, value in seen.items() if name not in ("q", "k", "v", "layout", "align")}
