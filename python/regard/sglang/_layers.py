"""What the back end does with SGLang's layers and pools. Like `_batches`, it imports no SGLang."""

from typing import Any

from torch import Tensor

from regard._engines.steps import Cache, Scores
from regard.sglang._batches import Batches, Metadata
from regard.torch import WorkList

# The attributes of a layer that Regard does not implement, each with the value that turns it off.
_PLAIN = {
    "is_cross_attention": False,
    "pos_encoding_mode": "NONE",
    "logit_capping_method": "tanh",
    "xai_temperature_len": -1,
}


class Layers:
    """The methods of SGLang's `AttentionBackend`."""

    forward_metadata: Metadata

    def __init__(
        self, pool: Any, batches: Batches, latent: bool = False, deterministic: bool = False
    ) -> None:
        self.token_to_kv_pool, self.batches = pool, batches
        self.latent, self.deterministic = latent, deterministic
        self._views: dict[int, tuple[object, Cache]] = {}

    def init_forward_metadata(self, forward_batch: Any) -> None:
        self.forward_metadata = self.batches.eager(forward_batch)

    def init_forward_metadata_out_graph(self, forward_batch: Any, in_capture: bool = False) -> None:
        self.forward_metadata = self.batches.for_graph(forward_batch, in_capture)
        self.init_forward_metadata_in_graph(forward_batch)  # SGLang does not call it for every kind of graph

    def init_forward_metadata_in_graph(self, forward_batch: Any) -> None:
        self.forward_metadata.step.work_list = self.forward_metadata.windowed.work_list = WorkList()

    def update_verify_buffers_to_fill_after_draft(self, spec_info: Any, cuda_graph_bs: int | None) -> None:
        self.batches.read_trees(self.forward_metadata.step, spec_info.custom_mask)

    def get_cuda_graph_seq_len_fill_value(self) -> int:
        return 1

    def forward_extend(
        self,
        q: Tensor,
        k: Tensor | None,
        v: Tensor | None,
        layer: Any,
        forward_batch: Any,
        save_kv_cache: bool = True,
        sinks: Tensor | None = None,
        **others: Any,
    ) -> Tensor:
        _refuse_unknown(layer, others)
        step, slots = self.forward_metadata.step, forward_batch.out_cache_loc
        reach = layer.sliding_window_size if layer.sliding_window_size >= 0 else None
        # In a tree, a draft's index is not its position.
        if reach is not None and step.draft_mask is not None:
            raise NotImplementedError("regard does not take a sliding window with trees of drafts")
        scores = Scores(layer.scaling, reach, layer.logit_cap or None, None, sinks, self.deterministic)
        causal = layer.attn_type.value == "decoder"
        q, out = q.reshape(-1, layer.tp_q_head_num, layer.qk_head_dim), forward_batch._attn_output
        if out is not None:
            out = out.view(-1, layer.tp_q_head_num, layer.v_head_dim)

        cache = self._open(layer)
        if self.latent and layer.qk_head_dim != cache.k.shape[3]:
            # The model has stored the latent vectors, and has expanded them into k and v.
            if k is None or v is None or any(forward_batch.extend_prefix_lens_cpu):
                raise NotImplementedError("regard takes expanded latent attention only with no cached prefix")
            return scores.over_new_tokens(q, k, v, step, causal, out)[0].flatten(1)

        to_windowed = self.batches.to_windowed
        if to_windowed is not None and self.token_to_kv_pool.layers_mapping[layer.layer_id][1]:
            step, slots = self.forward_metadata.windowed, to_windowed(slots)
        if save_kv_cache and k is not None:
            cache.store(k, None if self.latent else v, slots)
        return scores.over_cache(q, cache, step, causal, out)[0].flatten(1)

    forward_decode = forward_extend

    def _open(self, layer: Any) -> Cache:
        """The layer's buffers as pages."""
        k, v = self.token_to_kv_pool.get_kv_buffer(layer.layer_id)
        where = k.data_ptr(), v.data_ptr(), k.shape
        known, cache = self._views.get(layer.layer_id, (None, None))
        if cache is None or known != where:  # making views is slow
            cache = Cache(self._as_pages(k), self._as_pages(v))
            self._views[layer.layer_id] = where, cache
        # SGLang's models write a latent cache themselves too, and do not scale it.
        return cache if self.latent else cache.scaled(layer.k_scale, layer.v_scale)

    def _as_pages(self, buffer: Tensor) -> Tensor:
        """From [slots, heads, dim], or [pages, heads, page size, dim]."""
        if buffer.dim() == 4:
            return buffer.transpose(1, 2)
        _, heads, dim = buffer.shape
        return buffer.view(-1, self.batches.page_size, heads, dim)


def _refuse_unknown(layer: Any, keywords: dict[str, Any]) -> None:
    for name, value in keywords.items():
        if value is not None and value is not False:
            raise NotImplementedError(f"the model passes {name} to attention, which regard does not take")
    for name, plain in _PLAIN.items():
        if (value := getattr(layer, name)) != plain:
            raise NotImplementedError(f"the layer's {name} is {value!r}, which regard does not take")
