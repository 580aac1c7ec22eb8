"""transformers' continuous batching on Regard's pages gives what eager attention gives each prompt alone."""

from unittest import mock

import pytest
import torch
from models import batching, generated_in_batches, small, tokens

from regard.transformers import _batching, _pages

# With pages of 4, steps of 16 and a window of 5, the longest goes round its ring more than once.
LENGTHS, NEW = [50, 1, 9, 23, 4], 7
REFUSAL = "cannot do continuous batching here: "


def prompts_for(model):
    prompts = [tokens(model, length).tolist() for length in LENGTHS]
    return [*prompts, prompts[0][:17]]  # which may share the first one's pages


def assert_as_alone(model, prompts, results, tolerance=1e-4):
    """Each token is eager attention's likeliest after those before it, and has its probability."""
    model.set_attn_implementation("eager")
    assert len(results) == len(prompts)
    for prompt, result in zip(prompts, results, strict=True):
        assert len(result.generated_tokens) == NEW
        ids = torch.tensor(prompt + result.generated_tokens, device=model.device)
        scores = model(ids[None, :-1]).logits[0, -NEW:].float().log_softmax(-1)
        chosen = scores.gather(1, ids[-NEW:, None])[:, 0]
        torch.testing.assert_close(chosen, scores.amax(1), rtol=0, atol=tolerance)
        torch.testing.assert_close(chosen.new_tensor(result.logprobs), chosen, rtol=0, atol=tolerance)


@pytest.mark.parametrize("kind", ["llama", "mistral", "gemma2", "gpt_oss", "gemma4_text"])
@torch.no_grad()
def test_it_gives_the_tokens_of_generate(device, kind):
    model = small(kind).to(device)
    prompts = prompts_for(model)
    # A graph cannot hold the eager experts, which ask the device for their tokens.
    results = generated_in_batches(model, prompts, NEW, use_cuda_graph=False if kind == "gpt_oss" else None)
    for prompt, result in zip(prompts, results, strict=True):
        alone = model.generate(torch.tensor([prompt], device=device), max_new_tokens=NEW, do_sample=False)
        assert result.generated_tokens == alone[0, -NEW:].tolist()
    assert_as_alone(model, prompts, results)


@pytest.mark.parametrize(
    "settings",
    [{"use_cuda_graph": True}, {"use_async_batching": False}, {"use_cuda_graph": False}],
    ids=["all graphs", "no overlap", "no graphs"],
)
def test_graphs_and_overlap(gpu, settings):
    test_half_precision(gpu, **settings)


def test_a_busy_default_stream_does_not_clear_the_first_step(gpu, monkeypatch):
    reset = _batching._Inputs.reset

    def late_reset(inputs):
        torch.cuda._sleep(200_000_000)
        reset(inputs)

    monkeypatch.setattr(_batching._Inputs, "reset", late_reset)
    test_half_precision(gpu)


@torch.no_grad()
def test_a_graph_may_replay_the_arguments_of_an_earlier_step(monkeypatch):
    """As a CUDA graph does: later steps are padded to the same sizes, and change only tensors in place."""
    init, replays = _batching._Runner.__init__, []

    def init_with_graphs(runner, **given):
        init(runner, **given)
        runner.pad_inputs = runner.use_cuda_graph_varlen = runner.use_cuda_graph_decode = True

    def capture(runner, forward, _, *arguments):
        forward(*arguments)
        graph = mock.Mock(replay=lambda: replays.append(forward(*arguments)))
        runner.inputs_and_outputs.set_graph(graph)

    monkeypatch.setattr(_batching._Runner, "__init__", init_with_graphs)
    monkeypatch.setattr(_batching._Runner, "_capture_graph", capture)
    monkeypatch.setattr(_pages, "_LEAST_ROOM", 16)  # so that the table has several widths
    model = small("gemma2")
    prompts = prompts_for(model)
    assert_as_alone(model, prompts, generated_in_batches(model, prompts, NEW))
    assert replays


@torch.no_grad()
def test_half_precision(device, **settings):
    model = small("gemma2", head_dim=64).to(device, torch.float16)
    prompts = prompts_for(model)
    results = generated_in_batches(model, prompts, NEW, **settings)
    assert_as_alone(model.float(), prompts, results, tolerance=0.03)


@torch.no_grad()
def test_requests_may_wait_for_pages():
    model = small("llama")
    prompts = prompts_for(model)
    assert_as_alone(model, prompts, generated_in_batches(model, prompts, NEW, num_blocks=18))


@torch.no_grad()
def test_each_layer_makes_one_call_on_the_cache_itself():
    model, steps = small("gemma2"), []
    with mock.patch.object(_pages, "attention", wraps=_pages.attention) as attention:
        manager = model.init_continuous_batching(continuous_batching_config=batching())
        manager.warmup()
        attention.reset_mock()
        model.register_forward_hook(lambda *_: steps.append(attention.call_count))
        manager.start()
        manager.add_requests(prompts_for(model), max_new_tokens=NEW)
        results = [manager.get_result(timeout=60) for _ in range(len(LENGTHS) + 1)]
        cache = manager.batch_processor.cache
        manager.stop()
    assert [result.error for result in results] == [None] * len(results)
    assert steps == [2 * (step + 1) for step in range(len(steps))]
    tensors = [*cache.key_cache, *cache.value_cache] if hasattr(cache, "key_cache") else [cache.cache_tensor]
    read = {pages.untyped_storage().data_ptr() for call in attention.mock_calls for pages in call.args[1:]}
    assert read == {tensor.untyped_storage().data_ptr() for tensor in tensors}
    assert {call.kwargs["max_seqlen_q"] for call in attention.mock_calls} == {1, None}


@pytest.mark.parametrize(
    ("kind", "settings", "cause"),
    [
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, "mixes tokens outside attention, in its conv"),
        ("gemma2", {"use_bidirectional_attention": True, "is_causal": False}, "is not causal"),
        ("doge", {}, "has a bias"),
        ("diffllama", {}, "does not call attention once for each layer"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "rotary frequencies"),
        ("llama", {"kv_lora_rank": 8}, "latent attention"),
    ],
)
def test_refusals_reach_the_caller(kind, settings, cause):
    with pytest.raises(ValueError, match=f"{REFUSAL}.*{cause}"):
        generated_in_batches(small(kind, **settings), [[1, 2]], NEW)


@torch.no_grad()
def test_other_implementations_batch_as_before():
    model = small("llama")
    model.set_attn_implementation("sdpa")
    prompts = prompts_for(model)
    assert_as_alone(model, prompts, generated_in_batches(model, prompts, NEW))
