"""What each rank does in test_megatron.py: Megatron-Core's own layers, around Regard and around its unfused
attention. All ranks have the same seed, so they make the same tensors."""

import re
from functools import cache, partial
from itertools import pairwise
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.inference.contexts import StaticInferenceContext
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear, get_cuda_rng_tracker
from megatron.core.transformer import TransformerConfig, attention, build_module
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.utils import get_batch_on_this_cp_rank

from regard.distributed import shard
from regard.transformer_engine.megatron import TEDotProductAttention

TOKENS, BATCH, WIDTH = 24, 2, 32
PLACES = torch.arange(TOKENS)
FUTURE = (PLACES[:, None] < PLACES)[None, None]
MASKS = {
    None: None,
    "causal": FUTURE,
    "window": FUTURE | FUTURE.mT.tril(-6),
    "documents": FUTURE | (PLACES[:, None] // 10 != PLACES // 10),
    "keys": (torch.tensor([TOKENS, 15]).view(2, 1, 1, 1) <= PLACES).repeat(1, 1, TOKENS, 1),
}
assert_close = partial(torch.testing.assert_close, rtol=1e-5, atol=1e-5)


@cache
def _set_up():
    """Megatron takes a GPU for granted. Gives a group of this rank alone."""
    torch.cuda.current_device = lambda: "cpu"
    get_cuda_rng_tracker().fork = mock.MagicMock()
    parallel_state._set_global_memory_buffer()
    return dist.new_group([dist.get_rank()], use_local_synchronization=True)


def _config(**settings):
    sizes = {"num_layers": 1, "hidden_size": WIDTH, "num_attention_heads": 4, "init_method_std": 0.2}
    return TransformerConfig(**sizes, attention_dropout=0.0, use_cpu_initialization=True, **settings)


def _layer(core, kind="causal", cross=False, cp=None, comm_type=None, **settings):
    alone, config = _set_up(), _config(**settings, context_parallel_size=cp.size() if cp else 1)
    common = {"core_attention": core, "linear_proj": RowParallelLinear}
    if cross:
        layer, projections = attention.CrossAttention, ("linear_q", "linear_kv")
        spec = attention.CrossAttentionSubmodules
    else:
        layer, projections, spec = attention.SelfAttention, ("linear_qkv",), attention.SelfAttentionSubmodules
    submodules = spec(**common, **dict.fromkeys(projections, partial(ColumnParallelLinear, tp_group=alone)))
    groups = ProcessGroupCollection(tp=alone, cp=cp or alone)
    return layer(config, submodules, 1, AttnMaskType[kind], cp_comm_type=comm_type, pg_collection=groups)


def _pair(cp=None, comm_type=None, window_size=None, **settings):
    """Regard's layer, with the weights of the unfused one. That one gets a window as a mask."""
    ours = _layer(TEDotProductAttention, cp=cp, comm_type=comm_type, window_size=window_size, **settings)
    theirs = _layer(DotProductAttention, **settings)
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


def _results(layer, x, dout, *arguments, **keywords):
    x = x.clone().requires_grad_()
    out, _ = layer(x, *arguments, **keywords)
    learned = {name: tensor for name, tensor in layer.named_parameters() if name != "linear_proj.bias"}
    dx, *gradients = torch.autograd.grad(out, (x, *learned.values()), dout)
    return {"out": out.detach(), "dx": dx} | dict(zip(learned, gradients, strict=True))


def _compare(actual, expected, cut, group):
    """Megatron sums the parameters' gradients over the ranks that split a sequence."""
    for name in sorted(actual.keys() - {"out", "dx"}):
        dist.all_reduce(actual[name], group=group)
    assert_close(actual, expected | {name: cut(expected[name]) for name in ("out", "dx")})


def equals_unfused(group, mask, ours_gets_it, comm_type=None, **settings):
    def cut(tensor, name="tokens"):
        """As Megatron's data loader does, whose batch axis is the first."""
        if name == "attention_mask":
            return get_batch_on_this_cp_rank({name: tensor}, group)[name]
        return get_batch_on_this_cp_rank({name: tensor.transpose(0, 1)}, group)[name].transpose(0, 1)

    ours, theirs = _pair(group, comm_type, **settings)
    x, dout, memory = torch.randn(3, TOKENS, BATCH, WIDTH)
    memory = memory if settings.get("cross") else None
    hidden = cut(MASKS[mask], "attention_mask") if ours_gets_it else None
    actual = _results(ours, cut(x), cut(dout), hidden, memory)
    _compare(actual, _results(theirs, x, dout, MASKS[mask], memory), cut, group)


def documented_spec_equals_unfused(group):
    page, names = (Path(__file__).parents[2] / "docs/migrating.md").read_text(), {}
    exec(re.search(r"```py\n(from megatron.*?)```", page, re.DOTALL)[1], names)
    groups = ProcessGroupCollection(tp=_set_up(), cp=group)
    ours, theirs = (
        build_module(spec.submodules.self_attention, config=_config(), layer_number=1, pg_collection=groups)
        for spec in (names["spec"], names["get_gpt_layer_local_spec"]())
    )
    assert (type(ours.core_attention), type(theirs.core_attention)) == (
        TEDotProductAttention,
        DotProductAttention,
    )
    ours.load_state_dict(theirs.state_dict())
    x, dout = torch.randn(2, TOKENS, BATCH, WIDTH)
    assert_close(_results(ours, x, dout, None), _results(theirs, x, dout, FUTURE))


def packed_equals_unfused(group):
    """The batch names its own group. Padding is left out of the loss."""
    ours, theirs = _pair(num_query_groups=2)
    sums, starts = (torch.tensor(ends, dtype=torch.int32) for ends in ([0, 7, 11, 20], [0, 8, 12, 24]))
    slots = [range(*ends) for ends in pairwise(starts.tolist())]
    own = torch.cat([shard(torch.tensor(slot), 0, group=group) for slot in slots])
    x, dout = torch.randn(2, TOKENS, 1, WIDTH)
    padding = [7, 21, 22, 23]
    dout[padding] = 0
    slot = torch.bucketize(PLACES, starts, right=True)
    expected = _results(theirs, x, dout, FUTURE | (slot[:, None] != slot))
    expected["out"][padding] = 0
    packed = PackedSeqParams("thd", sums, sums, starts, starts, 12, 12, group.size(), group)
    actual = _results(ours, x[own], dout[own], None, packed_seq_params=packed)
    _compare(actual, expected, lambda tensor: tensor[own], group)


@torch.no_grad()
def decoding_equals_unfused(group):
    ours, theirs = (layer.eval() for layer in _pair(window_size=(5, 0)))
    x, cache, steps = torch.randn(TOKENS, BATCH, WIDTH), StaticInferenceContext(BATCH, TOKENS), []
    for step in x.split([TOKENS - 3, 1, 1, 1]):
        steps.append(ours(step, None, inference_context=cache)[0])
        cache.sequence_len_offset += len(step)
    assert_close(torch.cat(steps), theirs(x, MASKS["window"])[0])


@torch.no_grad()
def clipping_meets_the_threshold(group):
    """Clipping scales each head's queries and keys by its largest score over several micro-batches."""
    layer = _layer(TEDotProductAttention, qk_clip=True, qk_clip_threshold=0.5, add_bias_linear=False)
    batches = torch.randn(3, TOKENS, BATCH, WIDTH)

    def largest():
        q, k, _ = layer.get_query_key_value_tensors(batches.transpose(0, 1).flatten(1, 2))
        return (torch.einsum("ibhd,jbhd->hbij", q, k) / 8**0.5).masked_fill(FUTURE, -99).amax((1, 2, 3))

    for x in batches:
        layer(x, None)
    assert_close(layer.core_attention.current_max_attn_logits, largest())
    layer.clip_qk()
    assert_close(largest(), torch.full((4,), 0.5))


def sharded_offset(group):
    """Where this tensor-parallel rank's part lies in a distributed checkpoint."""
    config = TransformerConfig(
        num_layers=1, hidden_size=WIDTH, num_attention_heads=4, softmax_type="learnable"
    )
    groups = ProcessGroupCollection(tp=group, cp=_set_up())
    core = TEDotProductAttention(config, 1, AttnMaskType.causal, "self", pg_collection=groups)
    part = core.sharded_state_dict("core.", metadata={"dp_cp_group": groups.cp})["core.softmax_offset"]
    return part.global_shape, part.global_offset, part.local_shape
