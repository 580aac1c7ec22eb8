"""What each rank does in test_distributed.py. All ranks have the same seed, so they make the same tensors."""

import multiprocessing
from functools import partial
from itertools import accumulate
from unittest import mock

import torch
import torch.distributed as dist
from accuracy import LEARNED, assert_accurate
from oracle import unfused
from score_functions import every_pattern
from support import assert_same, lazily_negated, qkv, with_gradients
from torch.utils.data import DataLoader

import regard.torch
from regard.distributed import attention, shard, unshard


def documents(length):
    """Two rows, whose documents cross chunks, with padding between them and after."""
    rows = [([1, 2, 0, 5], [0.15, 0.6, 0.65]), ([9, 3, 4, 0], [0.02, 0.5, 0.8])]
    places = torch.arange(length) / length
    ids = torch.stack([torch.tensor(ids)[torch.bucketize(places, torch.tensor(ends))] for ids, ends in rows])
    return {"segment_ids_q": ids, "segment_ids_kv": ids}


def _terms(length):
    return {"alibi_slopes": torch.rand(12) / 8, "softcap": 3.0, "sinks": torch.randn(12), "scale": 0.3}


def _dropout(length):
    return {"dropout_p": 0.3, "rng_state": torch.tensor([5, -8])}


def _whole_tensors(length):
    lengths = torch.tensor([length, length // 3])
    per_score = {"bias": torch.randn(12, length, length), "mask": torch.rand(2, 1, 1, length) < 0.8}
    return per_score | {"seqlens_q": lengths, "seqlens_kv": lengths.flip(0)}


def _scattered_segments(length):
    names = ("segment_ids_q", "segment_ids_kv", "segment_pos_q", "segment_pos_kv")
    return {name: torch.randint(4, (2, length)) for name in names}


EXTRAS = {
    "documents": documents,
    "terms": _terms,
    "dropout": _dropout,
    "whole tensors": _whole_tensors,
    "scattered segments": _scattered_segments,
    "patterns": lambda length: every_pattern(2, 12, length, length),
}


def equals_one_device(
    group, strategy, case, device="cpu", *, length=48, dtype=torch.float32, heads=12, kv_heads=4, extras=()
):
    def cut(tensor, dim):
        """Padding is NaN, since it must never be read."""
        real = shard(torch.ones_like(tensor, dtype=torch.bool), dim, group=group)
        own = shard(tensor, dim, group=group)
        return (own.masked_fill(~real, torch.nan) if own.is_floating_point() else own).to(device)

    layout = case.get("layout", "bshd")
    tokens = qkv("cpu", dtype, queries=length, heads=heads, kv_heads=kv_heads)
    call = {name: torch.einsum(f"bshd->{layout}", t) for name, t in zip("qkv", tokens, strict=True)} | case
    learned = call.pop("learned", LEARNED)
    for extra in extras:
        call |= EXTRAS[extra](length)
    dout, dlse = torch.randn_like(call["q"]), torch.randn(2, heads, length)

    axes = dict.fromkeys(("q", "k", "v", "out"), layout.index("s")) | {"lse": 2}
    axes |= {name: 1 for name in call if name.startswith("segment")}
    tensors = {name: value for name, value in call.items() if torch.is_tensor(value)}
    own = {
        name: cut(t, axes[name]) if name in axes else t.to(device, copy=True) for name, t in tensors.items()
    }
    leaves = {name: own[name].requires_grad_() for name in learned if name in own}
    split = {"group": group, "strategy": strategy, "length": length}
    out, lse, largest = attention(**call | own, **split, return_lse=True, return_max_logit=True)
    torch.autograd.backward((out, lse), (cut(dout, axes["out"]), cut(dlse, 2)))

    results = {}
    for name, result in ({"out": out, "lse": lse} | {name: t.grad for name, t in leaves.items()}).items():
        if name in axes:
            result = unshard(result.detach(), axes[name], group=group)
            result, padding = result.tensor_split([length], axes[name])
            assert (padding == (-torch.inf if name == "lse" else 0)).all(), name
        else:
            dist.all_reduce(result, group=group)
        results[f"d{name}" if name in leaves else name] = result
    if dist.get_rank(group) == 0:
        assert_accurate(results, call, dout, dlse)
        scores = unfused(**call).x.amax((0, 2, 3)).float()
        torch.testing.assert_close(largest.cpu(), scores, rtol=1e-5, atol=1e-5)


def eight_bit_keys(group, strategy):
    q, *cache = qkv("cpu", torch.bfloat16, queries=21, kv_heads=2)
    inputs = [q, *(tensor.to(torch.float8_e4m3fn) for tensor in cache)]
    descales = {"k_descale": torch.tensor([0.5, 2.0]), "v_descale": torch.tensor([[4.0], [0.25]])}
    out = attention(
        *(shard(t, group=group) for t in inputs), **descales, group=group, strategy=strategy, length=21
    )
    k, v = (
        t.to(q.dtype) * descale.expand(2, 2)[:, None, :, None].to(q.dtype)
        for t, descale in zip(inputs[1:], descales.values(), strict=True)
    )
    assert_accurate({"out": unshard(out, length=21, group=group)}, {"q": q, "k": k, "v": v})


def eight_bit_products(group, strategy):
    whole = [tensor.to(torch.float8_e4m3fn) for tensor in qkv("cpu", queries=21, kv_heads=2)]
    descales = {"q_descale": torch.tensor([0.5, 2.0]), "v_descale": torch.tensor([[4.0], [0.25]])}
    own = [shard(tensor, group=group) for tensor in whole]
    assert_same(unshard(own[0], length=21, group=group).float(), whole[0].float())
    out = attention(*own, **descales, group=group, strategy=strategy, length=21)
    assert_accurate(
        {"out": unshard(out, length=21, group=group)}, dict(zip("qkv", whole, strict=True)) | descales
    )


def eight_bit_precision(group, strategy):
    whole = qkv("cpu", torch.bfloat16, queries=21, kv_heads=2)
    own = (shard(tensor, group=group) for tensor in whole)
    out = attention(*own, precision="8bit", group=group, strategy=strategy, length=21)
    call = dict(zip("qkv", whole, strict=True)) | {"precision": "8bit"}
    assert_accurate({"out": unshard(out, length=21, group=group)}, call)


def round_trip(group, length):
    whole = torch.randn(3, 2, length, requires_grad=True)
    own = shard(whole, -1, group=group)
    again = unshard(own, -1, length=length, group=group)
    assert_same(again, whole)
    (again * whole.detach()).sum().backward()
    dist.all_reduce(whole.grad, group=group)
    assert_same(whole.grad, whole.detach())
    return shard(torch.arange(1, length + 1), 0, group=group).tolist()


def without_length(group, strategy, length, segments=False, causal=False, in_worker=False):
    """The error, or else None once the result has been found to be one device's."""
    whole = dict(zip("qkv", qkv("cpu", queries=length), strict=True)) | (
        documents(length) if segments else {}
    )
    forked = {"num_workers": 1, "multiprocessing_context": "fork"} if in_worker else {}
    with mock.patch.dict(multiprocessing.current_process()._config, daemon=False):  # so that it may fork
        (own,) = DataLoader([whole], None, collate_fn=partial(_projected_shards, group), **forked)
    if segments == "of ones":
        own |= {name: torch.ones_like(ids) for name, ids in own.items() if name.startswith("segment")}
    try:
        out = attention(**own, group=group, strategy=strategy, causal=causal)
    except ValueError as error:
        return str(error)
    return torch.testing.assert_close(
        unshard(out, length=length, group=group), regard.torch.attention(**whole, causal=causal)
    )


def _projected_shards(group, whole):
    return {name: 1 * shard(tensor, group=group) for name, tensor in whole.items()}


def lazy_tensors(group, strategy):
    def attend(*shards):
        return attention(*shards, group=group, strategy=strategy, length=12)

    shards = [shard(tensor, group=group) for tensor in qkv("cpu", queries=12)]
    negated = with_gradients(attend, *map(lazily_negated, shards))
    torch.testing.assert_close(negated, with_gradients(attend, *shards))
    _, *gradients = with_gradients(lambda *shards: attend(*shards).sgn(), *shards)
    assert_same(gradients, list(map(torch.zeros_like, shards)))


def drawn_dropout(group, strategy):
    """With v the identity, out shows the mask. The ranks' generators differ."""
    q = torch.zeros(1, 24, 4, 24)
    v = torch.eye(24)[None, :, None].expand_as(q)
    torch.manual_seed(dist.get_rank(group))
    out = attention(
        *(shard(t, group=group) for t in (q, q, v)), group=group, strategy=strategy, dropout_p=0.5
    )
    return (unshard(out, group=group).transpose(1, 2) != 0).tolist()


def _exchange_copies(received, sent, group, exchange=dist.all_to_all_single):
    """The profiler misses a tensor that gloo's thread frees, so gloo gets copies in NumPy's memory."""
    arrived, leaving = (torch.from_numpy(t.detach().numpy().copy()) for t in (received, sent))
    exchange(arrived, leaving, group=group)
    received.copy_(arrived)


@mock.patch.object(dist, "all_to_all_single", _exchange_copies)
def peak_bytes(group, strategy):
    inputs = [shard(t, group=group).requires_grad_() for t in qkv("cpu", queries=768, heads=12, dim=64)]
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True
    ) as profile:
        attention(*inputs, group=group, strategy=strategy, causal=True).sum().backward()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


def refusal(group, common, last):
    """The error on this rank, where the last rank's arguments differ by `last`."""
    arguments = dict(zip("qkv", qkv("cpu", queries=8), strict=True)) | common
    if dist.get_rank(group) == dist.get_world_size(group) - 1:
        arguments |= last
    try:
        if "tensor" in arguments:
            unshard(arguments["tensor"], group=group)
        else:
            attention(**arguments, group=group)
    except (TypeError, ValueError, RuntimeError) as error:
        return f"{type(error).__name__}: {error}"
    return "no error"


def second_derivative(group, strategy):
    def penalty_gradients(attend, tensors):
        leaves = [tensor.requires_grad_() for tensor in tensors]
        first = torch.autograd.grad(attend(*leaves, causal=True).square().sum(), leaves, create_graph=True)
        return torch.autograd.grad(sum(gradient.square().sum() for gradient in first), leaves)

    whole = qkv("cpu", queries=24)
    try:
        split = partial(attention, group=group, strategy=strategy)
        found = penalty_gradients(split, [shard(tensor, group=group) for tensor in whole])
    except NotImplementedError as error:
        return str(error)
    expected = [shard(gradient, group=group) for gradient in penalty_gradients(regard.torch.attention, whole)]
    torch.testing.assert_close(list(found), expected)
    return None
