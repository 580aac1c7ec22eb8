"""The plug-ins for vLLM and SGLang with neither engine, on tensors of their shapes, strides and padding.

A GPU captures each shape of step once and replays it. tests/engines has the real engines drive the same code.
"""

import math
import subprocess
import sys
import tomllib
import weakref
from functools import partial
from importlib.metadata import EntryPoint
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from traffic import CONTEXT, E4M3, REQUESTS, STEPS, Traffic, random_trees, tree_masks

import regard
from regard._engines import versions
from regard._engines.steps import Scores, Step
from regard.sglang._batches import Batches
from regard.sglang._layers import Layers
from regard.vllm._layers import Layer, Metadata, open_latent, store_latent

ROOT = Path(__file__).parents[2]
ROWS, TOKENS = 4, 32  # that a graph has room for


def replayable(function, device):
    """A function that runs it again and gives its result: on a GPU by a graph, after a run to warm up."""
    if device == "cpu":
        return function
    function()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function()

    def replay():
        graph.replay()
        return result

    return replay


def load(buffer, values, fill):
    buffer[: len(values)], buffer[len(values) :] = values, fill


def unused(shape, eight_bits, device):
    """NaN, in the type that the engines store."""
    if eight_bits:
        return torch.full(shape, 0x7F, dtype=torch.uint8, device=device)
    return torch.full(shape, math.nan, dtype=torch.bfloat16, device=device)


class VllmGraph:
    """One shape of step, on buffers that vLLM updates in place. It pads with empty requests and -1."""

    def __init__(self, traffic, tokens, longest, forward):
        self.traffic, self.inputs = traffic, traffic.projections(tokens)
        indices = partial(torch.zeros, dtype=torch.int32, device=traffic.device)
        self.slots = torch.full((tokens,), -1, device=traffic.device)
        self.common = SimpleNamespace(
            num_reqs=ROWS,
            query_start_loc=indices(2 * ROWS + 1),
            seq_lens=indices(2 * ROWS),
            block_table_tensor=indices(2 * ROWS, traffic.table.shape[1]),
            max_query_len=longest,
            causal=True,
        )
        metadata = Metadata.of(self.common)
        self.replay = replayable(lambda: forward(*self.inputs, self.slots, metadata), traffic.device)

    def run(self, step):
        for buffer, values in zip(self.inputs, (step.q, step.k, step.v), strict=True):
            load(buffer, values, math.nan)
        load(self.slots, step.slots, -1)
        load(self.common.query_start_loc, step.starts, len(step.q))
        load(self.common.seq_lens, step.lengths, 0)
        load(self.common.block_table_tensor, self.traffic.table[step.requests], 0)
        return self.replay()


def vllm_steps(traffic, forward):
    decode, mixed = VllmGraph(traffic, ROWS, 1, forward), VllmGraph(traffic, TOKENS, TOKENS, forward)
    for counts in STEPS:
        step = traffic.step(counts)
        yield step, (decode if max(counts.values()) == 1 else mixed).run(step)


SLOPES = [0.5, 0.25, 0.125, 0.0625]
VLLM_OPTIONS = {
    "plain": ({}, {}),
    "window": ({"sliding_window": 8, "logits_soft_cap": 5.0}, {"window": (7, 0), "softcap": 5.0}),
    "alibi": ({"alibi_slopes": SLOPES}, {"alibi_slopes": torch.tensor(SLOPES)}),
    "8-bit": ({"kv_cache_dtype": "fp8"}, {}),
}


# The order in memory of layers, pages (B), heads, tokens (N) and columns.
@pytest.mark.parametrize(
    ("order", "options"),
    [
        *(("LBNHC", name) for name in VLLM_OPTIONS),
        ("LBHNC", "plain"),
        ("BLHNC", "8-bit"),
        ("BHLNC", "window"),
    ],
)
def test_vllm(device, order, options):
    theirs, ours = VLLM_OPTIONS[options]
    traffic, eight_bits = Traffic(device, 16), options == "8-bit"
    sizes = {"L": 2, "B": traffic.pages, "H": 2, "N": 16, "C": 128}
    caches = unused([sizes[axis] for axis in order], eight_bits, device).permute(*map(order.index, "LBHNC"))
    sinks = torch.randn(4, dtype=torch.bfloat16, device=device) if options == "window" else None
    with torch.device(device):
        layer = SimpleNamespace(_k_scale=torch.tensor([0.5, 0.125]), _v_scale=torch.tensor(0.25))
        impl = Layer(4, 64, 0.2, 2, **theirs, sinks=sinks)

    def forward(q, k, v, slots, metadata):
        outs = q.new_empty(2, *q.shape)
        for cache, out in zip(caches, outs, strict=True):
            impl.do_kv_cache_update(layer, k, v, cache, slots)
            impl.forward(layer, q, k, v, cache, metadata, out)
        return outs

    scales = (layer._k_scale, layer._v_scale) if eight_bits else None
    for step, outs in vllm_steps(traffic, forward):
        traffic.check(step, outs[0], scales, scale=0.2, sinks=sinks, **ours)
        assert torch.equal(outs[0], outs[1])
        assert not outs[0, len(step.q) :].any()


@pytest.mark.parametrize(("rotary", "eight_bits"), [(64, False), (64, True), (0, False)])
def test_vllm_with_latent_attention(device, rotary, eight_bits):
    traffic = Traffic(device, 16, heads=16, kv_heads=1, dim=512 + rotary, dim_v=512, latent=True)
    cache = unused((traffic.pages, 16, 512 + rotary), eight_bits, device)
    scale = torch.tensor(0.5, device=device)

    def forward(q, k, v, slots, metadata):
        store_latent(v[:, 0], k[..., 512:], cache, slots, scale)
        step = Step(metadata.starts, metadata.lengths, metadata.table, metadata.longest)
        return Scores(0.05).over_cache(q, open_latent(cache, 512, scale), step, True)[0]

    for step, out in vllm_steps(traffic, forward):
        traffic.check(step, out, (scale, scale) if eight_bits else None, scale=0.05)


def test_a_vllm_encoder_sees_both_ways_and_has_no_cache(device):
    traffic, impl = Traffic(device, 16), Layer(4, 64, 0.2, 2, sliding_window=5, attn_type="encoder_only")

    def forward(q, k, v, slots, metadata):
        impl.do_kv_cache_update(None, k, v, None, slots)
        return impl.forward(None, q, k, v, None, metadata, q.new_empty(q.shape))

    graph = VllmGraph(traffic, TOKENS, TOKENS, forward)
    for counts in ({0: 21, 1: 5}, {2: 30}):
        step = traffic.step(counts)
        traffic.check(step, graph.run(step), scale=0.2, causal=False, window=(4, 4))


def test_a_cache_that_vllm_drops_is_freed_at_once():
    impl, cache = Layer(4, 64, 0.2), torch.zeros(2, 4, 16, 128)
    impl.open(SimpleNamespace(_k_scale=None, _v_scale=None), cache)
    storage = weakref.ref(cache.untyped_storage())
    assert storage() is not None
    del cache
    assert storage() is None


def test_what_vllm_may_pass_in_a_step_is_honoured_or_refused():
    impl, out = Layer(4, 64, 0.2), torch.ones(3, 4, 64)
    assert not impl.forward(None, out, out, out, torch.empty(0), None, out).any()
    with pytest.raises(NotImplementedError, match="output_scale"):
        impl.forward(None, out, out, out, torch.empty(0), None, out, torch.ones(()))
    with pytest.raises(NotImplementedError, match="causal is a tensor"):
        Metadata.of(SimpleNamespace(causal=torch.ones(2)))


def mode(name):
    return SimpleNamespace(
        name=name,
        is_decode_or_idle=lambda: name == "DECODE",
        is_target_verify=lambda: name == "TARGET_VERIFY",
        is_extend_or_draft_extend_or_mixed=lambda: name == "EXTEND",
    )


class Sglang:
    """One layer. Row 0 of the requests and slot 0 of the cache take the padding, whose length is 1."""

    def __init__(self, traffic, eight_bits=False, windowed=False, **layer):
        self.traffic, self.graphs, device = traffic, {}, traffic.device
        (heads, dim), (kv_heads, _), (_, dim_v) = traffic.shapes
        slots = traffic.pages * traffic.page_size
        k, v = (unused((slots, kv_heads, n), eight_bits, device) for n in (dim, dim_v))
        k[: traffic.page_size], v[: traffic.page_size] = 0, 0
        k, v = (x.view(E4M3) if eight_bits else x for x in (k, v))
        buffers = (k, k[..., :dim_v] if traffic.latent else v)
        pool = SimpleNamespace(get_kv_buffer=lambda _: buffers, layers_mapping={0: (0, True)})
        # The windowed pool has the requests' pages in the opposite order.
        other = torch.arange(slots, device=device).view(traffic.pages, -1)
        other = torch.cat([other[:1], other[1:].flip(0)]).flatten()
        req_to_token = torch.zeros(1 + REQUESTS, CONTEXT + 4, dtype=torch.int32, device=device)
        req_to_token[1:, :CONTEXT] = traffic.slots
        batches = Batches(
            req_to_token, traffic.page_size, other.__getitem__ if windowed else None, trees=True
        )
        self.backend = Layers(pool, batches, traffic.latent)
        self.layer = SimpleNamespace(
            **{
                "layer_id": 0,
                "tp_q_head_num": heads,
                "qk_head_dim": dim,
                "v_head_dim": dim_v,
                "scaling": 0.1,
                "logit_cap": 0.0,
                "sliding_window_size": -1,
                "xai_temperature_len": -1,
                "k_scale": None,
                "v_scale": None,
                "attn_type": SimpleNamespace(value="decoder"),
                "is_cross_attention": False,
                "pos_encoding_mode": "NONE",
                "logit_capping_method": "tanh",
                **layer,
            }
        )

    def batch(self, name, rows, lengths, slots, **more):
        known = {
            "seq_lens": lengths,
            "seq_lens_cpu": lengths.cpu(),
            "batch_size": len(rows),
            "_attn_output": None,
        }
        return SimpleNamespace(
            forward_mode=mode(name), req_pool_indices=rows, out_cache_loc=slots, **known, **more
        )

    def extend(self, step, **keywords):
        new = {"extend_seq_lens": step.new, "extend_seq_lens_cpu": step.new.tolist()}
        batch = self.batch("EXTEND", step.requests.long() + 1, step.lengths.long(), step.slots, **new)
        self.backend.init_forward_metadata(batch)
        return self.backend.forward_extend(step.q.flatten(1), step.k, step.v, self.layer, batch, **keywords)

    def replay(self, step, masks=None):
        width = int(step.new[0])
        if width not in self.graphs:
            self.graphs[width] = self._capture(width)
        replay, batch, inputs = self.graphs[width]
        for buffer, values in zip(inputs, (step.q, step.k, step.v), strict=True):
            load(buffer, values, 0)
        load(batch.req_pool_indices, step.requests + 1, 0)
        load(batch.seq_lens, step.lengths - (width if width > 1 else 0), 1)
        load(batch.out_cache_loc, step.slots, 0)
        batch.seq_lens_cpu, batch.spec_info.custom_mask = batch.seq_lens.cpu(), masks
        self.backend.init_forward_metadata_out_graph(batch)
        return replay()

    def _capture(self, width):
        zeros = partial(torch.zeros, dtype=torch.int64, device=self.traffic.device)
        drafts = SimpleNamespace(draft_token_num=width, custom_mask=None)
        name = "DECODE" if width == 1 else "TARGET_VERIFY"
        batch = self.batch(name, zeros(ROWS), zeros(ROWS) + 1, zeros(ROWS * width), spec_info=drafts)
        inputs = self.traffic.projections(ROWS * width, 0)
        self.backend.init_forward_metadata_out_graph(batch, in_capture=True)

        def forward():
            self.backend.init_forward_metadata_in_graph(batch)
            return self.backend.forward_decode(*inputs, self.layer, batch)

        return replayable(forward, self.traffic.device), batch, inputs


@pytest.mark.parametrize(
    ("page_size", "kind"),
    [(1, "plain"), (16, "plain"), (1, "window"), (16, "window"), (1, "8-bit"), (1, "latent")],
)
def test_sglang(device, page_size, kind):
    shapes = (
        {"heads": 16, "kv_heads": 1, "dim": 576, "dim_v": 512, "latent": True} if kind == "latent" else {}
    )
    traffic, scales, options, layer = Traffic(device, page_size, **shapes), None, {}, {}
    if kind == "window":
        layer = {"windowed": True, "sliding_window_size": 7, "logit_cap": 5.0}
        options = {"window": (7, 0), "softcap": 5.0}
    if kind == "8-bit":
        scales = torch.tensor(0.5, device=device), torch.tensor(0.25, device=device)
        layer = {"eight_bits": True, "k_scale": scales[0], "v_scale": scales[1]}
    engine = Sglang(traffic, **layer)
    for counts in STEPS:
        step = traffic.step(counts)
        out = engine.replay(step) if max(counts.values()) == 1 else engine.extend(step)
        traffic.check(step, out, scales, scale=0.1, **options)


@pytest.mark.parametrize(("page_size", "drafts"), [(1, 6), (16, 20)])
def test_sglang_verifies_trees(device, page_size, drafts):
    traffic = Traffic(device, page_size)
    engine = Sglang(traffic)
    engine.extend(traffic.step({0: 21, 1: 5, 2: 1}))
    for requests in ((0, 1, 2), (2, 0)):
        step = traffic.step(dict.fromkeys(requests, drafts))
        theirs, ours = tree_masks(random_trees(len(requests), drafts), step.lengths)
        traffic.check(step, engine.replay(step, theirs), scale=0.1, mask=ours)


@pytest.mark.parametrize(
    ("layer", "keywords", "name"),
    [
        ({}, {"score_mod": abs}, "score_mod"),
        ({}, {"return_lse": True}, "return_lse"),
        ({"is_cross_attention": True}, {}, "is_cross_attention"),
        ({"xai_temperature_len": 1024}, {}, "xai_temperature_len"),
    ],
)
def test_what_an_sglang_layer_asks_is_honoured_or_refused(layer, keywords, name):
    traffic = Traffic("cpu", 1)
    with pytest.raises(NotImplementedError, match=name):
        Sglang(traffic, **layer).extend(traffic.step(STEPS[0]), **keywords)


def test_sglang_may_compile_its_model():
    traffic = Traffic("cpu", 1)
    engine = Sglang(traffic)
    engine.backend.forward_decode = torch.compile(engine.backend.forward_decode, backend="aot_eager")
    for _ in range(2):
        step = traffic.step({0: 1, 2: 1})
        traffic.check(step, engine.replay(step), scale=0.1)


def test_sglang_refuses_a_window_over_a_tree():
    traffic = Traffic("cpu", 1)
    with pytest.raises(NotImplementedError, match="a sliding window with trees"):
        Sglang(traffic, sliding_window_size=7).replay(traffic.step({0: 4}))


def test_importing_a_plug_in_imports_no_engine(tmp_path):
    for engine in versions.TESTED:
        (tmp_path / f"{engine}.py").write_text("raise SystemExit('imported')")
    script = "import sys, regard.vllm, regard.sglang; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


@pytest.fixture(params=versions.TESTED)
def untested(request, tmp_path, monkeypatch):
    """An engine of another release, with nothing in it. Gives its name, and the message that it earns."""
    engine = request.param
    (tmp_path / f"{engine}.py").touch()
    (tmp_path / f"{engine}-9.0.dist-info").mkdir()
    (tmp_path / f"{engine}-9.0.dist-info/METADATA").write_text(f"Name: {engine}\nVersion: 9.0\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delenv("REGARD_EXPERIMENTAL", raising=False)
    yield engine, f"tested with {engine} {versions.TESTED[engine][0]}.* and this is 9.0"
    sys.modules.pop(engine, None)


def test_an_untested_engine_still_starts_but_cannot_choose_regard(untested, monkeypatch):
    engine, message = untested
    groups = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
    group = next(group for group in groups if group.startswith(engine))
    with pytest.warns(UserWarning, match=f"{message}, with which it cannot register"):
        EntryPoint("regard", groups[group]["regard"], group).load()()
    choose = (
        partial(getattr, regard.vllm, "RegardBackend")
        if engine == "vllm"
        else partial(regard.sglang._create, None)
    )
    with pytest.raises(ImportError, match=f"{message}; set REGARD_EXPERIMENTAL=1"):
        choose()
    monkeypatch.setenv("REGARD_EXPERIMENTAL", "1")
    with pytest.warns(UserWarning, match=message):
        versions.require_tested(engine)


@pytest.mark.parametrize("engine", versions.TESTED)
def test_the_tested_versions_are_those_that_the_tests_install(engine):
    assert (
        f"{engine}=={versions.TESTED[engine][-1]}"
        in (ROOT / f"requirements/{engine}.txt").read_text().split()
    )
