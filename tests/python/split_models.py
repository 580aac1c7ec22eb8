"""The ranks' side of test_transformers_split.py."""

import copy

import pytest
import torch
import torch.distributed as dist
from models import padded, small, tokens
from support import fixed_dout
from torch.distributed.fsdp import fully_shard

from regard.transformers import context_parallel

LENGTH = 21  # which `shard` has to pad
REFUSAL = "cannot do context parallelism here: "
_NO_DROPOUT = {"gpt2": {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}}


def _batches(model):
    ids = tokens(model, 2, LENGTH)
    positions = torch.tensor([[*range(8), *range(13)], [*range(2), *range(16), *range(3)]])
    offsets = torch.tensor([0, 8, 21, 23, 39, 42])
    left, right = padded([LENGTH, 4], "left"), padded([LENGTH, 17], "right")
    for extras in (
        {},
        {"attention_mask": left, "position_ids": (left.cumsum(1) - 1) * left},
        {"attention_mask": right},
        {"position_ids": positions},
        {"position_ids": positions, "attention_mask": right},
        {"position_ids": positions, "cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets},
    ):
        batch = {name: x.to(ids.device) for name, x in extras.items()} | {"input_ids": ids}
        yield batch, batch.get("attention_mask", torch.ones_like(ids)).bool()


def _assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)


def _pair(group, kind, device="cpu", **options):
    whole = small(kind, **_NO_DROPOUT.get(kind, {})).to(device)
    split = copy.deepcopy(whole)
    context_parallel(split, group=group, **options)
    return split, whole


def _gradients(model):
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def equals_one_device(group, kind, strategy, device="cpu"):
    """Gradients add up over the batches, as they do over a step's."""
    split, whole = _pair(group, kind, device, strategy=strategy)
    for batch, real in _batches(whole):
        with torch.no_grad():
            _assert_close(split(**batch).logits[real], whole(**batch).logits[real])
        ours, theirs = (
            model(**batch, labels=batch["input_ids"].where(real, -100)) for model in (split, whole)
        )
        assert ours.logits is None
        _assert_close(ours.loss, theirs.loss)
        ours.loss.backward()
        theirs.loss.backward()
        _assert_close(_gradients(split), _gradients(whole))


def takes_a_loss_of_the_callers_own(group, kind):
    results, real = [], padded([LENGTH, 17], "right")
    embeddings = torch.randn(2, LENGTH, 64, requires_grad=True)
    for model in _pair(group, kind):
        outputs = model(inputs_embeds=embeddings, attention_mask=real, output_hidden_states=True)
        out = torch.cat([outputs[0][real.bool()], outputs.hidden_states[1][real.bool()]], 1)
        inputs = [embeddings, *model.parameters()]
        results.append((out, torch.autograd.grad(out, inputs, fixed_dout(out) / 40, materialize_grads=True)))
    _assert_close(*results)


def trains_with_checkpointing(group, wrapper, average_gradients):
    split, whole = _pair(group, "mistral", average_gradients=average_gradients)
    split.train().gradient_checkpointing_enable()
    wrapped = split
    if wrapper == "DDP":
        wrapped = torch.nn.parallel.DistributedDataParallel(split, process_group=group)
    if wrapper == "FSDP":
        for module in (*split.model.layers, split):
            fully_shard(module, mesh=dist.DeviceMesh.from_group(group, "cpu"))
    for batch, real in _batches(whole):
        for model in (wrapped, whole):
            model(**batch, labels=batch["input_ids"].where(real, -100), num_items_in_batch=50).loss.backward()
    found = {name: x.full_tensor() if wrapper == "FSDP" else x for name, x in _gradients(split).items()}
    _assert_close(found, _gradients(whole))


def refuses_inputs(group):
    model, _ = _pair(group, "gpt2")
    ids, right = tokens(model, 2, LENGTH), padded([LENGTH, 17], "right")
    for inputs, cause in (
        ({"input_ids": ids.roll(dist.get_rank(group), 1)}, "input_ids differs between ranks 0 and 1"),
        ({"attention_mask": torch.zeros(2, 1, LENGTH, LENGTH)}, "attention_mask is 4-D or a dict"),
        ({"attention_mask": right.roll(8, 1)}, "attention_mask has padding between tokens"),
        ({"attention_mask": right.flip(1)}, "GPT2LMHeadModel has absolute positions"),
        ({"attention_mask": right, "labels": ids}, "labels count the padding"),
        ({"position_ids": torch.arange(LENGTH)[None] * 2}, "position_ids skip ahead"),
        ({"labels": ids[:, 1:]}, "labels has shape"),
        ({"use_cache": True}, "use_cache is given"),
        ({"output_attentions": True}, "output_attentions is given"),
        ({"logits_to_keep": 1}, "logits_to_keep is given"),
    ):
        with pytest.raises(ValueError, match=REFUSAL + cause):
            model(**{"input_ids": ids} | inputs)
    with pytest.raises(ValueError, match=f"{REFUSAL}.* is given, and a split pass does not take it"):
        model.generate(ids, max_new_tokens=1)
    with pytest.raises(ValueError, match="is split already"):
        context_parallel(model, group=group)
    model.set_attn_implementation("eager")
    with pytest.raises(ValueError, match="GPT2LMHeadModel is set to 'eager'"):
        model(ids)
    with pytest.raises(ValueError, match="ModernBertModel's loss is not that of the next token"):
        _pair(group, "modernbert")[0](ids, labels=ids)
