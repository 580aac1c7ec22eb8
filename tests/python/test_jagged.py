"""Jagged nested tensors in `scaled_dot_product_attention`, beside PyTorch's on each sequence alone."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import Recorder, with_gradients

from regard.torch import scaled_dot_product_attention


def jagged(values, offsets, lengths=None):
    return torch.nested.nested_tensor_from_jagged(values, offsets, lengths).transpose(1, 2)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("gaps", [False, True])
def test_each_sequence_is_attended_alone(device, gaps, compiled):
    starts_q, starts_kv = (torch.tensor(starts, device=device) for starts in ([0, 3, 9], [0, 7, 11]))
    lengths = torch.tensor([5, 4], device=device) if gaps else None
    options = {"is_causal": True, "scale": 0.3, "enable_gqa": True}
    attend = partial(scaled_dot_product_attention, **options)
    if compiled:
        torch.compiler.reset()
        attend = torch.compile(attend, backend="aot_eager", fullgraph=True)

    def together(q, k, v):
        query = jagged(q, starts_q)
        out = attend(query, jagged(k, starts_kv, lengths), jagged(v, starts_kv, lengths))
        return (out + query).transpose(1, 2).values()

    def alone(q, k, v):
        spans = (slice(0, 3), slice(0, 5 if gaps else 7)), (slice(3, 9), slice(7, 11))
        parts = [[t.double().transpose(0, 1) for t in (q[i], k[j], v[j])] for i, j in spans]
        return (
            torch.cat([F.scaled_dot_product_attention(*part, **options) for part in parts], 1)
            .transpose(0, 1)
            .float()
            + q
        )

    inputs = [torch.randn(tokens, heads, 8, device=device) for tokens, heads in ((9, 4), (11, 2), (11, 2))]
    torch.testing.assert_close(with_gradients(together, *inputs), with_gradients(alone, *inputs))


def test_nothing_is_copied():
    x = torch.nested.nested_tensor(
        [torch.randn(3, 2, 8), torch.randn(5, 2, 8)], layout=torch.jagged
    ).transpose(1, 2)
    with Recorder() as recorder:
        out = scaled_dot_product_attention(x, x, x)
    ((arguments, results),) = recorder.calls
    assert {arguments[name].data_ptr() for name in "qkv"} == {x.values().data_ptr()}
    assert (out.values().data_ptr(), arguments["max_seqlen_q"]) == (results[0].data_ptr(), 5)


def test_what_it_cannot_do_is_refused_by_name():
    x, other = (jagged(torch.randn(9, 4, 8), torch.tensor([0, split, 9])) for split in (3, 4))
    with pytest.raises(TypeError, match="key is not jagged"):
        scaled_dot_product_attention(x, torch.randn(2, 4, 5, 8), x)
    with pytest.raises(ValueError, match="attn_mask"):
        scaled_dot_product_attention(x, x, x, torch.zeros(6, 6))
    with pytest.raises(ValueError, match="query has shape"):
        scaled_dot_product_attention(x.transpose(1, 2), x, x)
    with pytest.raises(ValueError, match="the same offsets"):
        scaled_dot_product_attention(x, x, other)
    with pytest.raises(ValueError, match="enable_gqa=False"):
        scaled_dot_product_attention(x, *[jagged(torch.randn(9, 2, 8), x.offsets())] * 2)
