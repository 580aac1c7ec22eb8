"""SGLang's own registry, pools, layers and batches, step by step against the oracle.

With no GPU there are no graphs, so the tests call the hooks in the order that its graph runner does.
"""

from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import torch
from sglang.srt.layers.attention.attention_registry import ATTENTION_BACKENDS
from sglang.srt.layers.radix_attention import AttentionType, RadixAttention
from sglang.srt.mem_cache import memory_pool as pools
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool
from sglang.srt.model_executor.forward_batch_info import ForwardBatch, ForwardMode
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
from sglang.srt.plugins import load_plugins
from sglang.srt.runtime_context import get_context
from sglang.srt.speculative.ngram_info import NgramVerifyInput
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm
from traffic import CONTEXT, E4M3, REQUESTS, STEPS, Traffic, random_trees, tree_masks

ROWS = 4  # that a graph has room for


@pytest.fixture(autouse=True)
def configure():
    """Gives a function that changes the server's arguments."""
    load_plugins()
    with ExitStack() as stack:

        def override(**fields):
            stack.enter_context(get_context().override_server_args(attention_backend="regard", **fields))

        override()
        yield override


def make_pool(kind, page_size, dtype=torch.bfloat16):
    size = REQUESTS * CONTEXT
    common = {
        "size": size,
        "page_size": page_size,
        "dtype": dtype,
        "device": "cpu",
        "enable_memory_saver": False,
    }
    heads = {"head_num": 2, "head_dim": 64}
    if kind == "latent":
        return pools.MLATokenToKVPool(**common, kv_lora_rank=512, qk_rope_head_dim=64, layer_num=1)
    if kind == "hybrid":
        return pools.HybridLinearKVPool(**common, **heads, full_attention_layer_ids=[0], mamba_pool=None)
    if kind == "windowed":
        pool = SWAKVPool(
            **common, **heads, size_swa=size, swa_attention_layer_ids=[0], full_attention_layer_ids=[1]
        )
        pages = torch.arange(size + page_size).view(-1, page_size)
        pool.register_mapping(torch.cat([pages[:1], pages[1:].flip(0)]).flatten())
        return pool
    return (pools.NoOpMHATokenToKVPool if kind == "none" else pools.MHATokenToKVPool)(
        **common, **heads, layer_num=1
    )


def make_backend(traffic, pool, **changes):
    requests = pools.ReqToTokenPool(REQUESTS, CONTEXT + 4, "cpu", enable_memory_saver=False)
    requests.req_to_token[1:, :CONTEXT] = traffic.slots
    runner = {
        "token_to_kv_pool": pool,
        "req_to_token_pool": requests,
        "kv_index_translator": SimpleNamespace(is_translating=False),
        "model_config": SimpleNamespace(
            context_len=CONTEXT, is_encoder_decoder=False, is_local_attention_model=False
        ),
        "page_size": traffic.page_size,
        "dtype": torch.bfloat16,
        "kv_cache_dtype": pool.dtype,
        "use_mla_backend": traffic.latent,
        "spec_algorithm": SpeculativeAlgorithm.NONE,
        "is_draft_worker": False,
        "sliding_window_size": None,
    }
    return ATTENTION_BACKENDS["regard"](SimpleNamespace(**runner | changes))


def batch_of(mode, rows, lengths, slots, **more):
    tokens = torch.zeros_like(slots)
    return ForwardBatch(
        mode, len(rows), tokens, rows, lengths, slots, int(lengths.sum()), seq_lens_cpu=lengths, **more
    )


def run(backend, layer, batch, inputs, **keywords):
    with forward_context(ForwardContext(attn_backend=backend), forward_batch=batch):
        return layer(*(x.flatten(1) for x in inputs), batch, **keywords)


def extend(backend, layer, step, **keywords):
    new = {"extend_seq_lens": step.new, "extend_seq_lens_cpu": step.new.tolist()}
    batch = batch_of(ForwardMode.MIXED, step.requests.long() + 1, step.lengths.long(), step.slots, **new)
    backend.init_forward_metadata(batch)
    return run(backend, layer, batch, (step.q, step.k, step.v), **keywords)


def as_in_a_graph(backend, layer, step, drafts=None, **keywords):
    """What a graph would hold is the metadata of the capture, so the step must reach that in place."""
    width, fill = int(step.new[0]), backend.get_cuda_graph_seq_len_fill_value()
    mode = ForwardMode.DECODE if drafts is None else ForwardMode.TARGET_VERIFY

    def padded(values, size, fill=0):
        return torch.cat([values, values.new_full((size - len(values), *values.shape[1:]), fill)])

    def batch(count):
        lengths = padded(step.lengths[:count].long() - (0 if drafts is None else width), ROWS, fill)
        rows, slots = (
            padded(step.requests[:count].long() + 1, ROWS),
            padded(step.slots[: count * width], ROWS * width),
        )
        return batch_of(mode, rows, lengths, slots, spec_info=drafts)

    backend.init_cuda_graph_state(ROWS, ROWS * width)
    backend.init_forward_metadata_out_graph(batch(0), in_capture=True)
    backend.init_forward_metadata_in_graph(batch(0))
    captured = backend.forward_metadata
    backend.init_forward_metadata_out_graph(batch(len(step.requests)))
    assert backend.forward_metadata is captured
    inputs = [padded(x, ROWS * width) for x in (step.q, step.k, step.v)]
    return run(backend, layer, batch(len(step.requests)), inputs, **keywords)


def check_steps(traffic, backend, layer, scales=None, keywords=None, **options):
    for counts in STEPS:
        step, forward = traffic.step(counts), as_in_a_graph if max(counts.values()) == 1 else extend
        traffic.check(step, forward(backend, layer, step, **keywords or {}), scales, scale=0.1, **options)


@pytest.mark.parametrize("dtype", [torch.bfloat16, E4M3], ids=str)
@pytest.mark.parametrize(
    ("kind", "page_size"),
    [("plain", 1), ("plain", 16), ("heads first", 16), ("hybrid", 1), ("windowed", 1), ("windowed", 16)],
)
def test_every_pool(kind, page_size, dtype, monkeypatch):
    monkeypatch.setenv("SGLANG_USE_HND_KVCACHE", str(int(kind == "heads first")))
    traffic, pool = Traffic("cpu", page_size), make_pool(kind, page_size, dtype)
    reach, sinks = 7 if kind == "windowed" else None, torch.randn(4, dtype=torch.bfloat16)
    layer = RadixAttention(4, 64, 0.1, 2, 0, logit_cap=5.0, sliding_window_size=reach)
    scales = layer.k_scale, layer.v_scale = torch.tensor(0.5), torch.tensor(0.25)
    options = {"window": (reach, 0), "softcap": 5.0, "sinks": sinks}
    check_steps(
        traffic,
        make_backend(traffic, pool),
        layer,
        scales if dtype == E4M3 else None,
        {"sinks": sinks},
        **options,
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, E4M3], ids=str)
def test_a_latent_pool(dtype):
    traffic = Traffic("cpu", 1, heads=16, kv_heads=1, dim=576, dim_v=512, latent=True)
    backend, layer = (
        make_backend(traffic, make_pool("latent", 1, dtype)),
        RadixAttention(16, 576, 0.1, 1, 0, v_head_dim=512),
    )
    check_steps(traffic, backend, layer, torch.ones(2) if dtype == E4M3 else None)


def test_an_encoder_sees_both_ways():
    traffic = Traffic("cpu", 1)
    layer = RadixAttention(4, 64, 0.1, 2, 0, sliding_window_size=4, attn_type=AttentionType.ENCODER_ONLY)
    step = traffic.step(STEPS[0])
    out = extend(make_backend(traffic, make_pool("plain", 1)), layer, step)
    traffic.check(step, out, scale=0.1, causal=False, window=(4, 4))


@pytest.mark.parametrize("page_size", [1, 16])
def test_trees_of_drafts(page_size, configure):
    configure(speculative_num_draft_tokens=6)
    traffic, layer = Traffic("cpu", page_size), RadixAttention(4, 64, 0.1, 2, 0)
    backend = make_backend(traffic, make_pool("plain", page_size), spec_algorithm=SpeculativeAlgorithm.NGRAM)
    extend(backend, layer, traffic.step({0: 21, 1: 5, 2: 1}))
    for requests in ((0, 1, 2), (2, 0)):
        step = traffic.step(dict.fromkeys(requests, 6))
        theirs, ours = tree_masks(random_trees(len(requests), 6), step.lengths)
        out = as_in_a_graph(backend, layer, step, NgramVerifyInput(custom_mask=theirs, draft_token_num=6))
        traffic.check(step, out, scale=0.1, mask=ours)

    # Where SGLang plans a step before its drafts exist, it hands over their masks later.
    trees = random_trees(2, 6)
    late = NgramVerifyInput(custom_mask=tree_masks(trees, step.lengths)[0], draft_token_num=6)
    backend.update_verify_buffers_to_fill_after_draft(late, ROWS)
    assert torch.equal(backend.forward_metadata.step.draft_mask[:2], trees)


def test_deterministic_inference_reaches_the_library_or_names_what_prevents_it(configure):
    traffic, pool = Traffic("cpu", 1), make_pool("plain", 1)
    configure(enable_deterministic_inference=True, chunked_prefill_size=-1)
    assert make_backend(traffic, pool).deterministic
    configure(enable_deterministic_inference=True, chunked_prefill_size=512)
    with pytest.raises(NotImplementedError, match="without --chunked-prefill-size -1"):
        make_backend(traffic, pool)


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("none", {}, "a cache in a NoOpMHATokenToKVPool"),
        ("plain", {"kv_cache_dtype": torch.float8_e5m2}, "a cache in torch.float8_e5m2"),
        ("plain", {"is_draft_worker": True}, "--speculative-draft-attention-backend"),
        (
            "plain",
            {"spec_algorithm": SpeculativeAlgorithm.NGRAM, "sliding_window_size": 7},
            "window with trees",
        ),
    ],
)
def test_what_it_does_not_take_is_named_at_the_start(kind, changes, message):
    with pytest.raises(NotImplementedError, match=message):
        make_backend(Traffic("cpu", 1), make_pool(kind, 1), **changes)
