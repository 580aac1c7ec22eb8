"""`FlopCounterMode` counts Regard as it counts matrix products, and as it counts PyTorch's attention."""

import subprocess
import sys

import pytest
import torch
from support import qkv, with_gradients
from torch.utils.flop_counter import FlopCounterMode, sdpa_backward_flop_count, sdpa_flop_count

from regard.torch import attention


def flops(function, *arguments, **keywords):
    with FlopCounterMode(display=False) as counter:
        function(*arguments, **keywords)
    return counter.get_total_flops()


@pytest.mark.parametrize("where", ["cpu", "meta"])
def test_dense_calls(where):
    q, k, _ = qkv(where, queries=5, keys=9)
    v = torch.randn(2, 9, 4, 24, device=where)
    shapes = [tensor.transpose(1, 2).shape for tensor in (q, k, v)]
    forward, backward = sdpa_flop_count(*shapes), sdpa_backward_flop_count((2, 4, 5, 24), *shapes)
    assert flops(attention, q, k[:, :, :2], v[:, :, :2], causal=True) == forward
    assert flops(with_gradients, attention, q, k, v) == forward + backward


def test_ragged_calls_count_their_real_tokens():
    q, k, v = qkv("cpu", queries=5, keys=9)
    per_pair, starts = 2 * 4 * (16 + 16), torch.tensor([0, 2, 5])
    assert flops(attention, q, k, v, seqlens_kv=torch.tensor([1, 7])) == per_pair * 5 * 8
    packed = {"layout": "thd", "cu_seqlens_q": starts}
    assert flops(attention, q[0], k[0], v[0], **packed, cu_seqlens_kv=starts) == per_pair * (4 + 9)
    pages = {"page_table": torch.tensor([[1], [0]]), "seqlens_kv": torch.tensor([9, 4])}
    assert flops(attention, q[0], k, v, **packed, **pages) == per_pair * (18 + 12)


def test_slow_parts_of_pytorch_hear_of_regard_only_once_they_are_imported():
    script = """if True:
        import sys, torch, regard.torch
        slow = {"torch._dynamo", "torch.distributed.tensor", "torch.utils.flop_counter"}
        assert not slow & set(sys.modules)
        from torch.utils.flop_counter import flop_registry
        assert torch.ops.regard.forward in flop_registry
    """
    subprocess.run([sys.executable, "-c", script], check=True)
