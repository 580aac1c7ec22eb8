"""`torch.onnx.export`, run by ONNX Runtime."""

import onnxruntime
import pytest
import torch
from accuracy import assert_accurate
from calls import calls
from hypothesis import given, settings
from score_functions import block_keywords
from support import qkv

from regard.torch import attention, patch, scaled_dot_product_attention
from regard.torch._onnx import _decompose


class Model(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def exported(function, inputs, **keywords):
    program = torch.onnx.export(Model(function).eval(), inputs, verbose=False, **keywords)
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())

    def run(*inputs):
        feed = {
            given.name: tensor.numpy() for given, tensor in zip(session.get_inputs(), inputs, strict=True)
        }
        return [torch.from_numpy(result) for result in session.run(None, feed)]

    return run


def test_every_option_in_one_model_of_any_length():
    slopes, sinks, table = torch.rand(4), torch.randn(4), torch.tensor([[1], [0]])
    blocks = block_keywords(2, 4, 1, 1)

    def model(q, k, v, lengths):
        bias, ids = q[:, None, :, 0, :1], (torch.arange(q.shape[1]) // 3).expand(2, -1)
        starts = torch.cat([lengths[:1] * 0, lengths.cumsum(0)])
        terms = {"bias": bias, "alibi_slopes": slopes, "sinks": sinks, "softcap": 3.0, "mask": bias > -1}
        packed = {"layout": "thd", "cu_seqlens_q": starts, "cu_seqlens_kv": starts, "causal": True}
        relative = q[0, :, :, 1].T.repeat(1, 2)[:, 1:]
        heads_first = scaled_dot_product_attention(*(t.transpose(1, 2) for t in (q, k, v)), enable_gqa=True)
        return [
            *attention(
                q, k, v, **terms, window=(3, 1), seqlens_q=lengths, seqlens_kv=lengths - 1, return_lse=True
            ),
            attention(q, k, v, segment_ids_q=ids, segment_ids_kv=ids, causal=True),
            attention(q, k, v, relative_bias=relative, **blocks),
            attention(q, k, v, page_table=table, seqlens_kv=lengths, causal=True),
            attention(*(t.flatten(0, 1) for t in (q, k, v)), **packed),
            heads_first.transpose(1, 2).view(2, -1, 64),
        ]

    def inputs(tokens):
        return *qkv("cpu", queries=tokens, kv_heads=2), torch.tensor([tokens - 2, tokens])

    any_length = {1: torch.export.Dim.DYNAMIC}
    run = exported(model, inputs(7), dynamic_shapes=((any_length, any_length, any_length, None),))
    longer = inputs(11)
    torch.testing.assert_close(run(*longer), model(*longer))


def test_the_largest_logit_converts():
    def model(q, k, v):
        starts = torch.tensor([0, 7, 17])
        packed = {"layout": "thd", "cu_seqlens_q": starts, "cu_seqlens_kv": starts}
        return [
            *attention(q, k, v, causal=True, sinks=torch.full((4,), 9.0), return_max_logit=True),
            *attention(q[0], k[0], v[0], **packed, return_max_logit=True),
        ]

    inputs = qkv("cpu")
    torch.testing.assert_close(exported(model, inputs)(*inputs), model(*inputs))


def test_a_patched_model_exports_as_before():
    inputs = qkv("cpu")
    with patch():
        run = exported(torch.nn.functional.scaled_dot_product_attention, inputs)
    torch.testing.assert_close(run(*inputs)[0], torch.nn.functional.scaled_dot_product_attention(*inputs))


@pytest.mark.parametrize(("name", "value"), [("dropout_p", 0.5), ("score_function", "score")])
def test_what_it_cannot_hold_is_refused(name, value):
    with pytest.raises(torch.onnx.OnnxExporterError, match=f"{name} is "):
        exported(lambda *inputs: attention(*inputs, **{name: value}), qkv("cpu"))


class Decomposing(torch.utils._python_dispatch.TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return _decompose(*args) if operator.namespace == "regard" else operator(*args, **kwargs or {})


@settings(max_examples=60)
@given(calls("cpu", patterns=True))
def test_the_exported_operations_meet_the_rule(call):
    call = {name: value for name, value in call.items() if not name.startswith("score_")}
    call = call | {"dropout_p": 0.0, "rng_state": None}
    with Decomposing():
        out, lse = attention(**call, return_lse=True)
    assert_accurate({"out": out, "lse": lse}, call)
