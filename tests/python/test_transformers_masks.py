"""What stands in for transformers' masks: its values, its memory, and its cost to the host."""

import copy
import types
from unittest import mock

import pytest
import torch
import transformers
from models import padded, small, tokens
from support import assert_same
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import masking_utils

from regard.torch import _attention
from regard.transformers._attention import attention_forward

LONG = 211  # no other size in these models is a multiple of it
create_mask = transformers.AttentionMaskInterface()["regard"]

FUNCTIONS = {
    "causal": masking_utils.causal_mask_function,
    "bidirectional": masking_utils.bidirectional_mask_function,
    "window": masking_utils.sliding_window_causal_mask_function(3),
    "two-sided window": masking_utils.sliding_window_bidirectional_mask_function(2),
    "chunks": masking_utils.chunked_causal_mask_function(3, torch.tensor([0, 2])),
    "or": masking_utils.or_masks(masking_utils.causal_mask_function, lambda b, h, q, kv: kv % 4 == 0),
    "strictly causal": lambda b, h, q, kv: kv < q,
}
SIZES = {
    "square": {"q_length": 9, "kv_length": 9},
    "cached": {"q_length": 2, "kv_length": 6, "q_offset": 7, "kv_offset": 3},
    "empty static cache": {"q_length": 5, "kv_length": 12},
    "static cache": {"q_length": 2, "kv_length": 12, "q_offset": torch.tensor(7)},
}


def both_masks(function="window", sizes="square"):
    """Regard's, and eager attention's."""
    given = {"mask_function": FUNCTIONS[function], "attention_mask": padded([9, 7], "left").bool()}
    given |= {"batch_size": 2, **SIZES[sizes]}
    return create_mask(**given), masking_utils.eager_mask(**given)


@pytest.mark.parametrize("sizes", SIZES)
@pytest.mark.parametrize("function", FUNCTIONS)
def test_a_mask_has_eager_attentions_elements_and_hides_the_same_keys(function, sizes):
    ours, eager = both_masks(function, sizes)
    assert_same(ours + 0, eager)
    q, (k, v) = torch.randn(2, 2, eager.shape[2], 8), torch.randn(2, 2, 2, eager.shape[3], 8)
    outs = [attention_forward(None, q, k, v, mask)[0] for mask in (ours, eager == 0)]
    torch.testing.assert_close(*outs)


def overwritten(mask):
    mask[:, 0].select(1, 2).fill_(-3)
    mask[:, :, 4] = -1
    mask.mul_(0.5)
    return mask


@pytest.mark.parametrize(
    "use",
    [
        lambda mask: torch.tensor([*mask.shape, mask.ndim, mask.size(-1), len(mask)]),
        lambda mask: mask[:, :, -3:, :],
        lambda mask: mask[:, :, 2:5, :7],
        lambda mask: mask[1, 0],
        lambda mask: mask.mT,
        lambda mask: mask.data,
        lambda mask: torch.ones(9).masked_fill(mask=mask[0, 0, 4] < 0, value=0) - mask,
        lambda mask: torch.cat([mask, mask], dim=-1),
        lambda mask: mask.to("cpu", torch.float64).contiguous().clamp(min=-1),
        lambda mask: mask.to(torch.bool),
        lambda mask: torch.tensor(mask.tolist()),
        copy.deepcopy,
        overwritten,
    ],
)
def test_a_model_may_use_a_mask_as_any_tensor(use):
    ours, eager = both_masks()
    assert_same(use(ours) * 1, use(eager) * 1)


def assert_linear(values):
    shapes = [value.shape for value in values if isinstance(value, torch.Tensor) and all(value.stride())]
    assert shapes
    assert [shape for shape in shapes if sum(size % LONG == 0 for size in shape) > 1] == []


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.results = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        results = operator(*args, **kwargs or {})
        self.results += tree_leaves(results)
        return results


def long_inputs(model, how):
    offsets = torch.tensor([0, 150, LONG])
    return {"input_ids": tokens(model, 1, LONG)} | {
        "plain": {},
        "padded": {"attention_mask": padded([LONG, 150], "left")[1:]},
        "positions": {"position_ids": torch.arange(LONG)[None] % 150},
        "positions, no cache": {"position_ids": torch.arange(LONG)[None] % 150, "use_cache": False},
        "offsets": {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets},
        "static cache": {"past_key_values": transformers.StaticCache(model.config, 2 * LONG)},
    }[how]


@pytest.mark.parametrize(
    "how", ["plain", "padded", "positions", "positions, no cache", "offsets", "static cache"]
)
@pytest.mark.parametrize("kind", ["gemma2", "gemma4_text", "llama4_text", "modernbert"])
@torch.no_grad()
def test_memory_is_linear(kind, how):
    model = small(kind)
    with Operations() as operations:
        model(**long_inputs(model, how))
    assert_linear(operations.results)


@pytest.mark.parametrize(
    ("kind", "how"),
    [
        ("gemma2", "padded"),
        ("gemma2", "positions, no cache"),
        ("gemma4_text", "offsets"),
        ("modernbert", "positions"),
    ],
)
@torch.no_grad()
def test_memory_is_linear_when_compiled(kind, how):
    model, values = small(kind), []

    def record(graph, _):
        values.extend(node.meta.get("example_value") for node in graph.graph.nodes)
        return graph

    torch.compiler.reset()
    inputs = long_inputs(model, how)
    torch.testing.assert_close(
        torch.compile(model, fullgraph=True, backend=record)(**inputs)[0], model(**inputs)[0]
    )
    assert_linear(values)


def test_memory_is_linear_whatever_transformers_calls_its_functions(monkeypatch):
    def renamed(function):
        code = function.__code__
        variables = tuple(f"other_{name}" for name in code.co_freevars)
        code = code.replace(co_name="other", co_qualname="other", co_freevars=variables)
        return types.FunctionType(code, function.__globals__, closure=function.__closure__)

    for name in ("and_masks", "sliding_window_overlay", "packed_sequence_mask_function"):
        build = getattr(masking_utils, name)
        monkeypatch.setattr(masking_utils, name, lambda *given, build=build: renamed(build(*given)))
    test_memory_is_linear("gemma2", "positions, no cache")


@torch.no_grad()
def test_a_mask_may_enter_a_compiled_layer():
    model = small("mistral")
    inputs = long_inputs(model, "positions")
    expected = model(**inputs).logits
    for layer in model.model.layers:
        layer.compile(fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(model(**inputs).logits, expected)


@pytest.mark.parametrize("how", ["padded", "positions"])
@torch.no_grad()
def test_a_model_exports_in_linear_memory(how):
    model = small("mistral", num_hidden_layers=1)
    inputs = long_inputs(model, how) | {"use_cache": False}
    program = torch.export.export(model, (), inputs)
    torch.testing.assert_close(program.module()(**inputs).logits, model(**inputs).logits)
    assert_linear([node.meta.get("val") for node in program.graph.nodes])


@torch.no_grad()
def test_generate_may_compile_its_steps():
    model = small("llama", num_hidden_layers=1)
    compiling = transformers.CompileConfig(backend="eager", mode=None, fullgraph=True)
    compiling._compile_all_devices = True
    inputs = {"input_ids": tokens(model, 2, 8), "attention_mask": padded([8, 3], "left"), "max_new_tokens": 4}
    inputs |= {"output_logits": True, "return_dict_in_generate": True}
    static = model.generate(**inputs, cache_implementation="static", compile_config=compiling)
    torch.testing.assert_close(static.logits, model.generate(**inputs).logits)


def test_ordinary_calls_reach_attention_with_no_tensors_but_q_k_and_v():
    model = small("llama")
    ids = tokens(model, 2, 14)
    with mock.patch.object(_attention, "attend", wraps=_attention.attend) as attention:
        model(ids, use_cache=False)
        model(ids, position_ids=torch.arange(14)[None])
        model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=2)
    assert [list(call.args[1]) for call in attention.mock_calls] == [["q", "k", "v"]] * 8
