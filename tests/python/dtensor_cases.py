"""The ranks' side of test_dtensor.py."""

from functools import cache, partial

import torch
import torch.distributed as dist
import torch.nn.functional as F
from score_functions import every_pattern
from support import qkv
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.experimental import context_parallel
from torch.distributed.tensor.experimental._attention import context_parallel_unshard

from regard.torch import attention, patch


@cache
def _mesh(dims):
    return init_device_mesh("cpu", (4,) if dims == 1 else (2, 2))


def _placements(axes):
    return [Replicate() if axis is None else Shard(axis) for axis in axes]


def _call(kind, kv_heads):
    q, k, v = qkv("cpu", batch=4, queries=8, heads=8, kv_heads=kv_heads)
    learned, fixed = {"q": q, "k": k, "v": v}, {"causal": True}
    if kind == "terms":
        learned |= {"bias": torch.randn(8, 1, 8), "sinks": torch.randn(8)}
        fixed |= {"alibi_slopes": torch.rand(4, 8), "mask": torch.rand(4, 1, 8, 8) < 0.8}
        fixed |= {"seqlens_q": torch.tensor([8, 3, 5, 0]), "seqlens_kv": torch.tensor([8, 7, 5, 1])}
        fixed |= {"dropout_p": 0.3, "rng_state": torch.tensor([3, 4])}
    elif kind == "patterns":
        fixed |= every_pattern(4, 8, 8, 8)
        learned |= {name: fixed.pop(name) for name in ("relative_bias", "score_floats")}
    elif kind == "thd":
        learned = {name: tensor.flatten(0, 1) for name, tensor in learned.items()}
        fixed |= {"layout": "thd"} | dict.fromkeys(
            ["cu_seqlens_q", "cu_seqlens_kv"], torch.tensor([0, 5, 32])
        )
    elif kind != "bshd":
        learned = {name: torch.einsum(f"bshd->{kind}", tensor) for name, tensor in learned.items()}
        fixed |= {"layout": kind}
    return learned, fixed


def equals_one_device(_, kind, axes, result_axes, kv_heads=4, compiled=False):
    """q, k, v and sinks are DTensors. Any other tensors are plain."""
    mesh, (learned, fixed) = _mesh(len(axes)), _call(kind, kv_heads)
    placements = dict.fromkeys("qkv", _placements(axes)) | {"sinks": [Replicate()] * mesh.ndim}
    if kv_heads == 1:
        placements["k"] = placements["v"] = placements["sinks"]
    spread = [distribute_tensor(t, mesh, placements[n]) if n in placements else t for n, t in learned.items()]

    def run(*tensors):
        return attention(**dict(zip(learned, tensors, strict=True)), **fixed, return_lse=True)

    with CommDebugMode() as communication:
        out, _ = run(*spread)
    assert list(out.placements) == _placements(result_axes)
    if axes == result_axes and "dropout_p" not in fixed:
        assert communication.get_total_counts() == 0

    def loss(function, *tensors):
        out, lse = map(_whole, function(*tensors))
        return out.sin().sum() + lse.sigmoid().sum()

    function = torch.compile(run, backend="aot_eager", fullgraph=True) if compiled else run
    actual = [_whole(result) for result in _with_gradients(partial(loss, function), spread)]
    torch.testing.assert_close(actual, _with_gradients(partial(loss, run), learned.values()))


def _with_gradients(loss, tensors):
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    value = loss(*leaves)
    return [value, *torch.autograd.grad(value, leaves)]


def _whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def reads_pages(_, axis):
    q, k, v = qkv("cpu", batch=4, queries=1, keys=8)
    pages = {"page_table": torch.tensor([[2], [0], [3], [1]]), "seqlens_kv": torch.tensor([8, 3, 5, 1])}
    out = attention(distribute_tensor(q, _mesh(1), [Shard(axis)]), k, v, **pages)
    assert out.placements == (Shard(axis),)
    torch.testing.assert_close(out.full_tensor(), attention(q, k, v, **pages))


def replicas_drop_the_same(_):
    inputs = [distribute_tensor(tensor, _mesh(1)) for tensor in qkv("cpu")]
    torch.manual_seed(dist.get_rank())
    return attention(*inputs, dropout_p=0.5).to_local().tolist()


def _heads_first():
    """With a narrower v, PyTorch is unfused. It takes 20 s to find a sharding for its fused CPU operator."""
    return [torch.randn(4, 2, 8, dim) for dim in (16, 16, 8)]


def patched_dtensors(_):
    whole = _heads_first()
    with patch() as counts:
        out = F.scaled_dot_product_attention(*(distribute_tensor(t, _mesh(1), [Shard(0)]) for t in whole))
    assert "a DTensor" in counts.passed_on
    torch.testing.assert_close(out.full_tensor(), F.scaled_dot_product_attention(*whole))


def patched_context_parallel(_):
    whole = _heads_first()
    own = [tensor.clone() for tensor in whole]
    with context_parallel(_mesh(1), buffers=own, buffer_seq_dims=[2] * 3), patch():
        out = F.scaled_dot_product_attention(*own)
        (out,) = context_parallel_unshard(_mesh(1), [out], [2])
    torch.testing.assert_close(out, F.scaled_dot_product_attention(*whole))
