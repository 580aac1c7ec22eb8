"""Runs transformers' continuous batching on Regard's paged attention.

Continuous batching has no interface for an attention implementation, so four of its classes are subclassed.
Its scheduler, allocator and sampling are unchanged. Where it would list every cached token for the layers to
gather, the subclasses pass a page table.
"""

import inspect
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.generation.continuous_batching import cache, continuous_api, initialization
from transformers.generation.continuous_batching.cache import PagedAttentionCache
from transformers.generation.continuous_batching.continuous_api import ContinuousBatchingManager
from transformers.generation.continuous_batching.input_outputs import ContinuousBatchingIOs
from transformers.generation.continuous_batching.model_runner import ModelRunner
from transformers.utils.generic import is_flash_attention_requested

from regard.transformers._attention import ATTEND
from regard.transformers._models import NAME
from regard.transformers._pages import PURPOSE, Step, page_tables, window_of, with_longer_ring
from regard.transformers._probe import attending, read_layers, refuse, require_regard

_BATCH_TOKENS = 8192  # transformers' default
_PREPARE = inspect.signature(ContinuousBatchingIOs.prepare_batch_tensors)


def serve_batches() -> None:
    """Installs the subclasses. They take effect only for models that use Regard."""
    _substitute(_Manager, lambda given: given["model"].config.get_text_config())
    _substitute(_Cache, lambda given: given["config"])
    _substitute(_Inputs, lambda given: given["config"])
    _substitute(_Runner, lambda given: given["cache"].config)
    for module in (initialization, cache):
        vars(module)["is_flash_attention_requested"] = _needs_no_mask
    if hook := vars(continuous_api).get("hook_cached_tensor_meta"):
        vars(continuous_api)["hook_cached_tensor_meta"] = partial(_cached_tensors, hook)


def _substitute(ours: Any, config_of: Callable[[dict[str, Any]], PreTrainedConfig]) -> None:
    """Makes the base class build `ours` for a model that is on Regard."""
    theirs = ours.__base__
    init = theirs.__init__

    @wraps(init)
    def choose_and_init(self: Any, *arguments: Any, **keywords: Any) -> None:
        given = inspect.signature(init).bind(self, *arguments, **keywords).arguments
        if type(self) is theirs and config_of(given)._attn_implementation == NAME:
            self.__class__ = ours
            del given["self"]
            ours.__init__(self, **given)
        else:
            init(self, *arguments, **keywords)

    theirs.__init__ = choose_and_init


def _needs_no_mask(config: PreTrainedConfig, **version: Any) -> bool:
    """Replaces `is_flash_attention_requested`, by which batching sizes its memory and chooses graphs.

    Like FlashAttention, Regard needs no dense mask. A call that gives a version asks for the FlashAttention
    library itself, and keeps its answer.
    """
    is_regard = config._attn_implementation == NAME
    return (is_regard and not version) or is_flash_attention_requested(config, **version)


def _cached_tensors(hook: Callable[..., Any], model: PreTrainedModel, /, **keywords: Any) -> Any:
    """Each layer's key and value shapes, by which transformers after 5.17 sizes its cache.

    Its own hook records what a layer stores. Regard stores what a layer passes to attention.
    """
    if model.config.get_text_config()._attn_implementation != NAME:
        return hook(model, **keywords)
    pairs = enumerate((layer.k, layer.v) for layer in read_layers(model, PURPOSE))
    return {index: [(x.shape, x.dtype, x.device) for x in pair] for index, pair in pairs}


def _check(model: PreTrainedModel) -> None:
    """Refuses a model in the caller's thread, since an error in the generating thread is only logged."""
    config, name, layers = model.config.get_text_config(), type(model).__name__, read_layers(model, PURPOSE)
    if any(layer.k.shape != layer.v.shape for layer in layers) or getattr(config, "kv_lora_rank", None):
        refuse(PURPOSE, f"{name} has latent attention, or keys and values of two sizes")
    if [getattr(layer.module, "layer_idx", None) for layer in layers] != [*range(config.num_hidden_layers)]:
        refuse(PURPOSE, f"{name} does not call attention once for each layer_idx")
    for index, layer in enumerate(layers):
        if not layer.rule.get("causal") or layer.rule.get("window") != window_of(config, index):
            refuse(PURPOSE, f"layer {index} of {name} is not causal with the window that its config gives")


class _Manager(ContinuousBatchingManager):
    """Checks the model, and chooses the settings that the caller left open."""

    def __init__(self, **given: Any) -> None:
        _check(given["model"])
        super().__init__(**given)
        asked, settings = given["continuous_batching_config"], self.continuous_batching_config
        if asked.use_cuda_graph is None:  # steps with prompts have too many sizes to repay a capture
            settings.use_cuda_graph = (
                False,
                settings.cuda_graph_booleans[1] and self.model.device.type == "cuda",
            )
        if asked.use_async_batching is None:
            settings.use_async_batching = any(settings.cuda_graph_booleans)
        if getattr(self.model.config.get_text_config(), "sliding_window", None):
            settings.max_batch_tokens = settings.max_batch_tokens or _BATCH_TOKENS  # `_Cache` needs it now

    def switch_to_cb_friendly_attn(self, model: Any, *_: Any, **__: Any) -> None:
        require_regard(model, PURPOSE)  # a persistent manager may outlive the setting


class _Cache(PagedAttentionCache):
    """Gives sliding-window layers a ring of pages that is long enough to be read in place."""

    def __init__(self, config: PreTrainedConfig, **given: Any) -> None:
        super().__init__(with_longer_ring(config, given["continuous_batching_config"]), **given)


class _Inputs(ContinuousBatchingIOs):
    """A step's inputs, with lengths and page tables in place of the indices of all cached tokens.

    With asynchronous batching, one instance prepares a step on the host and copies it to another on the
    device.
    """

    def __init__(self, **given: Any) -> None:
        super().__init__(**given)
        self._static: dict[torch.Size, Tensor] = {}

    def prepare_batch_tensors(self, *arguments: Any, **keywords: Any) -> None:
        call = _PREPARE.bind(self, *arguments, **keywords)
        call.arguments["max_kv_read"] = 0
        super().prepare_batch_tensors(*call.args[1:])
        rows = self._get_num_sequences(call.arguments["use_padding"])
        lengths, tables = page_tables(self.cache, [future.state for future in self.requests_in_batch], rows)
        self._load(lengths, tables, all(future.query_length == 1 for future in self.requests_in_batch))

    def _transfer_inputs(self, other: Any, *arguments: Any, **keywords: Any) -> None:
        # This comes first because it waits for the default stream. transformers clears the device's inputs
        # there and copies them on another, so on a busy GPU the clearing could overtake the first step's.
        other._load(self._lengths, self._tables, self._decoding)
        super()._transfer_inputs(other, *arguments, **keywords)

    def _load(self, lengths: Tensor, tables: Tensor, decoding: bool) -> None:
        self._lengths, self._tables, self._decoding = self._placed(lengths), self._placed(tables), decoding

    def _placed(self, values: Tensor) -> Tensor:
        """Copies values into the buffer for their shape, whose address a CUDA graph may hold.

        No running step reads this instance's buffers, so the copy need not wait for one.
        """
        if values.shape not in self._static:
            with torch.inference_mode(False):
                self._static[values.shape] = torch.empty_like(values, device=self.device)
        return self._static[values.shape].copy_(values)

    def get_model_kwargs(self, use_padding: bool = False) -> Any:
        inputs = dict(super().get_model_kwargs(use_padding))
        step = Step(self.config, inputs, self._lengths, self._tables, self._decoding)
        for name in ("cache", "cu_seq_lens_q", "cu_seq_lens_k", "is_causal"):  # the model would act on these
            inputs.pop(name, None)
        return inputs | attending(step, self.input_ids[None, : self.num_q_tokens], self.model_dtype)

    def _get_graph_key(self) -> tuple[int, ...]:
        return self.num_q_tokens, self._decoding, *self._tables.shape


class _Runner(ModelRunner):
    """Tells decoding steps from the others by `Step.decoding`, and limits the warm-up."""

    def compute_batch(self, model: Any, batch_data: Any) -> None:
        self._decoding = batch_data[ATTEND].decoding
        super().compute_batch(model, batch_data)

    def _get_forward_fn(self, *arguments: Any, **which: Any) -> Any:
        if "use_block_table" in which:  # how transformers 5.17 says that a step only decodes
            which["use_block_table"] = self._decoding
        return super()._get_forward_fn(*arguments, **which)

    def run_one_warmup(self, model: Any, num_q_tokens: int, max_kv_read: int | None) -> float:
        """Warms up with no cached tokens. transformers 5.17 would exceed the model's largest position."""
        if max_kv_read is not None:
            positions = getattr(self.cache.config, "max_position_embeddings", None)
            num_q_tokens, max_kv_read = min(num_q_tokens, positions or num_q_tokens), 0
        seconds = super().run_one_warmup(model, num_q_tokens, max_kv_read)
        if (stream := self.inputs_and_outputs.compute_stream) is not None:
            stream.synchronize()  # the next step overwrites this one's inputs
        return seconds
