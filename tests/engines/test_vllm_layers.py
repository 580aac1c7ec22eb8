"""vLLM's own selector, layers, cache allocation and metadata, step by step against the oracle."""

from contextlib import contextmanager

import pytest
import torch
from traffic import CONTEXT, STEPS, Traffic
from vllm import EngineArgs
from vllm.config import set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import Attention
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.core.kv_cache_planning import get_global_kv_cache_groups, plan_kv_cache
from vllm.v1.kv_cache_interface import KVCacheLayout
from vllm.v1.worker.utils import allocate_kv_cache
from whole_models import save_random

from regard.vllm import RegardBackend


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_random("one key-value head", tmp_path_factory.mktemp("model"))


@contextmanager
def configured(model, dtype="bfloat16", **settings):
    settings = {"block_size": 16, "max_model_len": CONTEXT, "skip_tokenizer_init": True} | settings
    arguments = EngineArgs(model, attention_backend="REGARD", dtype=dtype, enforce_eager=True, **settings)
    config = arguments.create_engine_config()
    with set_current_vllm_config(config), set_default_torch_dtype(config.model_config.dtype):
        yield config


class Model:
    """Two layers that are given the same tokens. Layer 1 may share layer 0's cache."""

    def __init__(self, config, traffic, layout="LBNHC", shared=False, **options):
        self.config, self.traffic, self.names = config, traffic, ["layers.0.attn", "layers.1.attn"]
        options |= {"num_kv_heads": 2, "cache_config": config.cache_config}
        first = Attention(4, 64, 0.2, prefix=self.names[0], **options)
        options["kv_sharing_target_layer_name"] = self.names[0] if shared else None
        self.layers = first, Attention(4, 64, 0.2, prefix=self.names[1], **options)
        assert first.attn_backend is RegardBackend

        config.cache_config.kv_cache_layout = layout
        needs = [{layer.layer_name: layer.get_kv_cache_config(config) for layer in self.layers[: 2 - shared]}]
        _, (plan,) = plan_kv_cache(config, needs, [2**20], get_global_kv_cache_groups(config, needs))
        caches = allocate_kv_cache(plan, torch.device("cpu"), KVCacheLayout[layout])
        for layer in self.layers:
            layer.bind_kv_cache(caches.get(layer.layer_name, caches[self.names[0]]))
        spec = needs[0][self.names[0]].spec
        self.builder = RegardBackend.get_builder_cls()(spec, self.names, config, torch.device("cpu"))

    def run(self, step, causal=True):
        common = CommonAttentionMetadata(
            query_start_loc=step.starts,
            query_start_loc_cpu=step.starts,
            seq_lens=step.lengths,
            num_reqs=len(step.lengths),
            num_actual_tokens=len(step.q),
            max_query_len=int(step.new.max()),
            max_seq_len=int(step.lengths.max()),
            block_table_tensor=self.traffic.table[step.requests],
            slot_mapping=step.slots,
            causal=causal,
        )
        metadata, slots = (dict.fromkeys(self.names, x) for x in (self.builder.build(0, common), step.slots))
        # As under a piecewise graph, the tokens have padding that the metadata knows nothing of.
        inputs = [torch.cat([x.flatten(1), x.flatten(1)[:1] * torch.nan]) for x in (step.q, step.k, step.v)]
        with set_forward_context(metadata, self.config, slot_mapping=slots):
            first, second = (layer(*inputs) for layer in self.layers)
        assert torch.equal(first, second)
        return first


@pytest.mark.parametrize("layout", [layout.name for layout in KVCacheLayout])
@pytest.mark.parametrize("cache", ["auto", "fp8"])
def test_every_layout_and_type_of_cache(model, cache, layout):
    traffic, scales = Traffic("cpu", 16), (torch.tensor([0.5, 0.125]), torch.tensor(0.25))
    with configured(model, kv_cache_dtype=cache) as config:
        layers = Model(config, traffic, layout)
        for layer in layers.layers:
            layer._k_scale, layer._v_scale = scales
        for step in map(traffic.step, STEPS):
            traffic.check(step, layers.run(step), scales if cache == "fp8" else None, scale=0.2)


SINKS, SLOPES = torch.tensor([-1.0, 0, 1, 2], dtype=torch.bfloat16), [0.5, 0.25, 0.125, 0.0625]


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"per_layer_sliding_window": 8, "sinks": SINKS}, {"window": (7, 0), "sinks": SINKS}),
        (
            {"alibi_slopes": SLOPES, "logits_soft_cap": 5.0},
            {"alibi_slopes": torch.tensor(SLOPES), "softcap": 5.0},
        ),
        ({"per_layer_sliding_window": 8}, {"window": (7, 7), "causal": False}),
        ({"shared": True}, {}),
        ({"head_size_v": 32}, {}),
    ],
)
def test_a_layers_options(model, theirs, ours):
    traffic = Traffic("cpu", 16, dim_v=theirs.get("head_size_v"))
    with configured(model) as config:
        layers = Model(config, traffic, **theirs)
        for step in map(traffic.step, STEPS):
            traffic.check(step, layers.run(step, ours.get("causal", True)), scale=0.2, **ours)


def test_batch_invariance_reaches_the_library_or_names_what_prevents_it(model, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    with configured(model, enable_chunked_prefill=False, enable_prefix_caching=False):
        assert Attention(4, 64, 0.2).impl.scores.deterministic
    with configured(model), pytest.raises(ValueError, match="needs --no-enable-chunked-prefill"):
        Attention(4, 64, 0.2)


@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        ({"kv_cache_dtype": "fp8_e5m2"}, {}, "kv_cache_dtype not supported"),
        ({"kv_cache_dtype": "fp8", "dtype": "float32"}, {}, "a fp8 cache for a model in torch.float32"),
        ({}, {"head_size": 640}, "head_size not supported"),
        ({}, {"use_alibi_sqrt": True}, "use_alibi_sqrt is not supported"),
    ],
)
def test_vllm_refuses_what_is_not_declared(model, settings, options, message):
    with configured(model, **settings) as config, pytest.raises(ValueError, match=message):
        Attention(
            **{"num_heads": 4, "head_size": 64, "scale": 0.2} | options, cache_config=config.cache_config
        )
