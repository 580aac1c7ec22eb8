"""What holds the binding to the table of arguments."""

import inspect
import json
from pathlib import Path

import pytest
import torch
from calls import calls
from hypothesis import given, settings
from hypothesis import strategies as st
from support import qkv

from regard._arguments import DEFAULTS, GRADIENTS, INPUTS, KEYWORDS, OUTPUTS, read_keywords
from regard._shapes import Spec, axes_of, joined_axes, result_spec
from regard.torch import _attention, attention
from regard.torch._launch import launch
from regard.torch._operators import OPERATORS


def test_the_signature_has_the_tables_keywords_and_defaults():
    parameters = inspect.signature(attention).parameters.values()
    defaults = {p.name: p.default for p in parameters if p.kind == p.KEYWORD_ONLY}
    expected = {name: DEFAULTS.get(name) for name in KEYWORDS}
    assert defaults == expected | {
        "deterministic": None,
        "out": None,
        "work_list": None,
        "return_lse": False,
        "return_max_logit": False,
    }


def test_every_keyword_is_passed_on_under_its_own_name(monkeypatch):
    call = {name: torch.zeros(()) if name in INPUTS else name for name in ("q", "k", "v", *KEYWORDS)}
    monkeypatch.setattr(_attention, "attend", lambda options, tensors, *returned: [options | tensors])
    passed = attention(**call | {"window": (1, 2)})
    assert (passed.pop("window_left"), passed.pop("window_right"), call.pop("window")) == (1, 2, "window")
    assert {name: id(value) for name, value in passed.items()} == {n: id(value) for n, value in call.items()}


@pytest.mark.parametrize("operator", OPERATORS)
def test_the_operators_take_every_row(operator):
    schema = getattr(torch.ops.regard, operator).default._schema
    assert {argument.name for argument in schema.arguments} >= {*INPUTS, *DEFAULTS}


@pytest.mark.parametrize("operator", ["forward", "backward"])
def test_programs_that_release_0_1_exported_give_the_same_results(operator):
    """They hold their inputs, and the results that they gave then."""
    extra = {"results": ""}
    program = torch.export.load(Path(__file__).parent / f"saved/torch_{operator}.pt2", extra_files=extra)
    assert getattr(torch.ops.regard, operator).default in [node.target for node in program.graph.nodes]
    results = program.module()(*program.example_inputs[0])
    torch.testing.assert_close(results, tuple(map(torch.tensor, json.loads(extra["results"]))))


@settings(max_examples=30)
@given(data=st.data())
def test_compilers_are_told_the_layouts_that_results_have(data):
    def spec_of(tensor):
        return Spec(str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape), tensor.stride())

    call = dict(data.draw(calls("cpu", patterns=True)))
    options, tensors = read_keywords(call.pop("q"), call.pop("k"), call.pop("v"), call)
    results = dict(zip(OUTPUTS, launch("forward", options, tensors, OUTPUTS), strict=True))
    if "page_table" not in tensors:
        saved = {"out": results["out"], "stats": results["stats"], "dout": results["out"]}
        names = tuple(name for name in GRADIENTS if GRADIENTS[name] in tensors)
        results.update(zip(names, launch("backward", options, tensors | saved, names), strict=True))
    inputs = {name: spec_of(tensor) for name, tensor in tensors.items()}
    for name, result in results.items():
        assert spec_of(result) == result_spec(name, options["layout"], inputs), name


def test_axes_follow_the_layout_and_the_rank():
    assert [axes_of(name, "sbhd") for name in ("q", "dv", "lse", "seqlens_q")] == ["ibhd", "jbge", "bhi", "b"]
    assert [axes_of(name, "thd") for name in ("out", "stats")] == ["ihe", "hi2"]
    assert [axes_of(name, "bhsd", paged=True) for name in "qk"] == ["bhid", "..gd"]
    assert [axes_of("bias", "bshd", 2), axes_of("alibi_slopes", "bshd", 1)] == ["ij", "h"]


def test_vmap_joins_the_batch_unless_the_entries_share_what_is_mapped_or_learned():
    shapes = dict(zip("qkv", (tensor.shape for tensor in qkv("meta")), strict=True))
    shapes |= {"bias": (1, 4, 19, 19), "mask": (2, 1, 1, 19), "sinks": (4,)}
    joined = dict.fromkeys(("q", "k", "v", "mask", "dk"), 0)
    assert joined_axes(DEFAULTS, shapes, {"mask"}, ["dk"]) == joined
    assert joined_axes(DEFAULTS, shapes, {"bias"}, ["out"]) is None
    assert joined_axes(DEFAULTS, shapes, {"q"}, ["dsinks"]) is None
    assert joined_axes(DEFAULTS | {"dropout_p": 0.1}, shapes, {"q"}, ["out"]) is None
