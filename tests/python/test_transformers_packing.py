"""Documents packed into a transformers model's rows give what each gives alone, or are refused."""

import copy

import pytest
import torch
import transformers
from families import candidate_inputs, eager_models
from models import padded, small, tokens
from support import fixed_dout

LENGTHS = [9, 2, 7]
REFUSAL = "cannot keep these packed documents apart"


def collated(model, lengths=LENGTHS, start=0, offsets=False):
    collator = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=offsets)
    batch = collator([{"input_ids": tokens(model, length).tolist()} for length in lengths])
    batch["position_ids"] += start
    del batch["labels"]
    return {name: x.to(model.device) if torch.is_tensor(x) else x for name, x in batch.items()}


def alone(model, batch, lengths=LENGTHS):
    """By eager attention."""
    model.set_attn_implementation("eager")
    parts = zip(batch["input_ids"].split(lengths, 1), batch["position_ids"].split(lengths, 1), strict=True)
    out = torch.cat([model(ids, position_ids=positions)[0] for ids, positions in parts], 1)
    model.set_attn_implementation("regard")
    return out


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "kind", ["llama", "olmo3", "llama4_text", "doge", "gpt_oss", "gemma4_text", "bert", "modernbert"]
)
@pytest.mark.parametrize(
    ("packing", "keywords"),
    [({}, {}), ({}, {"use_cache": False}), ({"start": 1}, {}), ({"offsets": True}, {})],
    ids=["positions", "no cache", "from 1", "offsets"],
)
def test_each_document_is_as_if_alone(device, kind, packing, keywords):
    model = small(kind).to(device)
    batch = collated(model, **packing)
    assert_close(model(**batch, **keywords)[0], alone(model, batch))


@pytest.mark.parametrize("rows", [1, 2])
@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize(
    ("positions", "lengths"),
    [([*range(8), *range(16)], [8, 16]), ([0] * 4, [1] * 4), ([*range(6), *range(3, 8)], [6, 5])],
)
def test_one_rule_for_every_batch_size(positions, lengths, use_cache, rows):
    model = small("llama")
    batch = {
        "input_ids": tokens(model, rows, len(positions)),
        "position_ids": torch.tensor([positions] * rows),
    }
    assert_close(model(**batch, use_cache=use_cache)[0], alone(model, batch, lengths))


@pytest.mark.parametrize("kind", ["mistral", "llama4_text"])
@pytest.mark.parametrize("sides", [(0, 0), (3, 0), (0, 3)])
def test_a_packed_row_may_be_padded_too(device, kind, sides):
    model = small(kind).to(device)
    batch = collated(model)
    batch["attention_mask"] = torch.ones_like(batch["input_ids"])
    row = {name: torch.nn.functional.pad(x, sides) for name, x in batch.items()}
    assert_close(model(**row)[0][:, row["attention_mask"][0].bool()], alone(model, batch))


def test_offsets_are_enough_where_positions_are_relative():
    model = small("llama")
    batch = collated(model, offsets=True)
    assert_close(model(**batch | {"position_ids": None})[0], alone(model, batch))


def test_a_static_cache_may_take_packed_documents(device):
    model = small("gemma2").to(device).requires_grad_(False)
    batch, cache = collated(model), transformers.StaticCache(model.config, 30)
    model(batch["input_ids"], past_key_values=cache)
    cache.reset()
    assert_close(model(**batch, past_key_values=cache)[0], alone(model, batch))


CONTINUED = f"{REFUSAL}: new tokens would see every document"


@pytest.mark.parametrize("offsets", [False, True])
@pytest.mark.parametrize("static", [False, True])
@torch.no_grad()
def test_no_pass_continues_from_packed_documents(device, static, offsets):
    model = small("mistral").to(device)
    batch, new = collated(model, offsets=offsets), tokens(model, 1, 2)
    cache = transformers.StaticCache(model.config, 30) if static else None
    cache = model(**batch, past_key_values=cache).past_key_values
    for continued in (
        lambda: model(new[:, :1], past_key_values=cache),
        lambda: model(new[:, :1], position_ids=batch["position_ids"][:, -1:] + 1, past_key_values=cache),
        lambda: model.model(new, None, None, copy.deepcopy(cache)),
        lambda: model.generate(
            torch.cat([batch["input_ids"], new], 1), past_key_values=cache, max_new_tokens=1
        ),
    ):
        with pytest.raises(ValueError, match=CONTINUED):
            continued()
    if static:
        cache.reset()
        model(new[:, :1], past_key_values=cache)
        assert_close(model(new[:, 1:], past_key_values=cache).logits, model(new).logits[:, 1:])


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generate_takes_no_packed_prompt(cache):
    model = small("llama")
    batch, settings = collated(model), {"cache_implementation": cache, "max_new_tokens": 2}
    with pytest.raises(ValueError, match=CONTINUED):
        model.generate(**batch, **settings)
    ids, real = tokens(model, 2, 6), padded([6, 3], "left")
    given = model.generate(ids, attention_mask=real, position_ids=(real.cumsum(1) - 1) * real, **settings)
    assert given.tolist() == model.generate(ids, attention_mask=real, **settings).tolist()


def test_a_mask_of_the_callers_own_may_continue_one_of_them():
    model = small("llama")
    batch, new = collated(model), tokens(model, 1, 1)
    visible = torch.tensor([True] * 9 + [False] * 9 + [True])[None, None, None]
    step = model(new, visible, torch.tensor([[9]]), model(**batch).past_key_values)
    assert_close(step.logits, model(torch.cat([batch["input_ids"][:, :9], new], 1)).logits[:, 9:])


@torch.no_grad()
def test_nor_does_a_compiled_pass_continue_from_them():
    model = small("llama", num_hidden_layers=1)
    compiled, new = torch.compile(model, fullgraph=True, backend="eager"), tokens(model, 1, 1)
    whole, packed = collated(model, [sum(LENGTHS)]), collated(model)
    expected = model(torch.cat([whole["input_ids"], new], 1)).logits[:, -1:]
    assert_close(compiled(new, past_key_values=compiled(**whole).past_key_values).logits, expected)
    cache = compiled(**packed).past_key_values
    with pytest.raises(ValueError, match=CONTINUED):
        model(new, past_key_values=cache)
    with pytest.raises(RuntimeError, match=CONTINUED):
        compiled(new, past_key_values=cache)
    with pytest.raises(RuntimeError, match=CONTINUED):
        compiled(**packed, past_key_values=transformers.StaticCache(model.config, 30))


def test_forward_may_be_called_directly_on_a_model_that_changed_its_attention():
    model = small("modernbert")
    batch = collated(model)
    expected = alone(model, batch)
    assert_close(model.forward(batch["input_ids"], None, batch["position_ids"])[0], expected)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_layers_keep_them_apart_in_backward(reentrant):
    model = small("mistral").train()
    batch, gradients = collated(model, offsets=True), []
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    for run in (lambda: model(**batch)[0], lambda: alone(model, batch)):
        model.zero_grad()
        if gradients:
            model.gradient_checkpointing_disable()
        (out := run()).backward(fixed_dout(out))
        gradients.append([parameter.grad for parameter in model.parameters()])
    assert_close(*gradients)


def test_a_vision_tower_is_not_cut_at_the_texts_offsets():
    model, _ = next(eager_models("llava"))
    inputs = next(candidate_inputs(model, batch=1))
    offsets = torch.tensor([0, 3, inputs["input_ids"].shape[1]])
    expected = model(**inputs).image_hidden_states
    model.set_attn_implementation("regard")
    assert_close(model(**inputs, cu_seq_lens_q=offsets, cu_seq_lens_k=offsets).image_hidden_states, expected)


@pytest.mark.parametrize("offsets", [False, True])
def test_compiled(offsets):
    model = small("mistral", num_hidden_layers=1)
    batch = collated(model, offsets=offsets)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert_close(compiled(**batch)[0], alone(model, batch))


def test_compiled_with_dynamic_shapes_and_checkpointing():
    model = small(
        "bert", num_hidden_layers=1, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0
    ).train()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    for lengths in (LENGTHS, [3, 10]):
        batch = collated(model, lengths)
        assert_close(compiled(**batch, use_cache=False)[0], alone(model, batch, lengths))


def test_layers_that_no_mask_can_part_are_refused_when_compiled_too():
    model = small("lfm2", layer_types=["conv", "full_attention"]).requires_grad_(False)
    batch = collated(model)
    with pytest.raises(ValueError, match=f"{REFUSAL}: Lfm2ForCausalLM's conv layers"):
        model(**batch)
    compiled, whole = (
        torch.compile(model, fullgraph=True, backend="aot_eager"),
        collated(model, [sum(LENGTHS)]),
    )
    assert_close(compiled(**whole)[0], model(**whole)[0])
    with pytest.raises(RuntimeError, match=f"{REFUSAL}: Lfm2ForCausalLM's conv layers"):
        compiled(**batch)


def test_other_refusals_name_their_cause():
    llama, bert = small("llama"), small("bert")
    batch = collated(llama, offsets=True)
    cache = llama(tokens(llama, 1, 4)).past_key_values
    with pytest.raises(ValueError, match="start from an empty cache"):
        llama(**batch, past_key_values=cache)
    with pytest.raises(ValueError, match="both cu_seq_lens_q and a 4-D attention_mask"):
        llama(**batch, attention_mask=torch.zeros(1, 1, 18, 18))
    with pytest.raises(ValueError, match="BertModel has absolute positions"):
        bert(**batch | {"position_ids": None})
    with pytest.raises(ValueError, match="MobileBertModel's trigram layers"):
        small("mobilebert")(**batch)
    with pytest.raises(ValueError, match="scales queries by their place in so long a row"):
        small("llama4_text", floor_scale=18)(**batch)
    plain = tokens(llama, 1, 18)
    assert_close(
        llama(plain)[0], alone(llama, {"input_ids": plain, "position_ids": torch.arange(18)[None]}, [18])
    )
