"""A tiny random model of any transformers family, and inputs for it, from the names in its configuration."""

import contextlib
import copy
import inspect
import re

import torch
import transformers
from transformers.models.auto import modeling_auto

TOKENS, VOCABULARY, FIRST_WORD = 14, 160, 100  # special tokens get the ids below FIRST_WORD
MOST_PARAMETERS, LARGEST_INPUT = 40_000_000, 2_000_000
HEADS = ("IMAGE_TEXT_TO_TEXT", "SPEECH_SEQ_2_SEQ", "SEQ_TO_SEQ_CAUSAL_LM", "CAUSAL_LM")
CLASS_NAMES = {
    family: name if isinstance(name, str) else name[0]
    for mapping in ("MODEL_MAPPING_NAMES", *(f"MODEL_FOR_{head}_MAPPING_NAMES" for head in reversed(HEADS)))
    for family, name in getattr(modeling_auto, mapping).items()
}
# An encoder with a language-model head would only be called as a decoder.
CLASS_NAMES |= {
    family: modeling_auto.MODEL_MAPPING_NAMES[family]
    for family in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    if CLASS_NAMES.get(family, "").endswith(("ForCausalLM", "LMHeadModel"))
    and family in modeling_auto.MODEL_MAPPING_NAMES
}
FAMILIES = sorted(CLASS_NAMES)

_DEPTH = r"(.*_)?(num|n)_(\w+_)?(layers?|blocks)|(en|de)coder_layers|depth"
_WIDTH = r"(.*_)?(hidden_size|hidden_dim|embed_dim|embedding_size|embedding_dim|d_model|n_embd)|dim|emb_dim"
_NEEDED = r"num_key_value_heads|head_dim|vocab_size|attn_layer_indices|.*experts.*"  # even if None by default
_SHALLOW = {
    r"attn_layer_period|expert_layer_period": 2,
    r"attn_layer_offset|expert_layer_offset": 1,
    r"attn_layer_indices": [1],
    r"(.*_)?vocab_size(_per_layer_input)?": VOCABULARY,
    r"num_(kv_shared|nextn_predict|mtp)_layers": 0,
    r"first_k_dense_replace|num_dense_layers|n_group|topk_group|n_shared_experts": 1,
    r"(num|n|moe_num)_(local_|routed_)?experts": 4,
    r"num_experts_per_tok(en)?|moe_topk|moe_k|top_k_experts|moe_top_k": 2,
    r".*(intermediate_size(_mlp)?|ffn_dim|ffn_hidden_size|mlp_dim)|d_ff|dff|n_inner": 32,
    r"sliding_window(_size)?|attention_chunk_size|local_attention": 4,
}


def _sizes(head_dim):
    return {
        r"(.*_)?(num|n)_(attention_|key_value_|kv_|query_)?heads?|.*coder_attention_heads": 2,
        r"(global_|swa_)?head_dim|d_kv|kv_channels|attention_head_dim": head_dim,
        r"\w+_lora_rank": 16,
        _WIDTH: 2 * head_dim,
    }


# Tried in turn. Rotary embeddings with several axes need their head dim, and some models all their sizes.
_RECIPES = [
    (2, _SHALLOW | _sizes(16)),
    (4, _SHALLOW | _sizes(128)),
    (2, _SHALLOW | _sizes(64)),
    (1, _SHALLOW),
]


def _shrunk(config, depth, sizes, special):
    """A small copy of a configuration. `special` gathers the new ids of special tokens."""
    fields, layers = vars(config), getattr(config, "num_hidden_layers", None)
    rows = list(zip(*(value for value in fields.values() if _one_for_each_layer(value, layers)), strict=True))
    kept = sorted({rows.index(row) for row in rows})[:4]  # one layer of each kind
    kept = sorted(
        (kept + [index for index in range(len(rows)) if index not in kept])[: max(depth, len(kept))]
    )

    def shrunk(name, value):
        size = next((size for pattern, size in sizes.items() if re.fullmatch(pattern, name)), None)
        if isinstance(value, transformers.PreTrainedConfig):
            return _shrunk(value, depth, sizes, special)
        if _one_for_each_layer(value, layers):
            return [value[index] if size is None else size for index in kept]
        if name.endswith(("_indexes", "_indices", "_layer_ids", "feature_layer")) and isinstance(
            value, (list, tuple)
        ):
            return list(range(depth))[-len(value) :] if value else None
        if type(value) is not int:
            return size if value is None and re.fullmatch(_NEEDED, name) else None
        if re.search(r"token_(id|index)$", name):
            return value if value < 4 else special.setdefault(value, 4 + len(special))
        if re.fullmatch(_DEPTH, name) and size is None:
            return len(kept) if kept and value == layers else min(value, depth)
        if name == "image_size" and type(fields.get("patch_size")) is int:
            return min(value, 4 * fields["patch_size"])
        return size if value > 1 else value

    small = {name: shrunk(name, fields.get(name, ())) for name in inspect.signature(type(config)).parameters}
    return type(config)(**{name: value for name, value in small.items() if value is not None})


def _one_for_each_layer(value, layers):
    return (
        isinstance(value, list) and len(value) == layers > 4 and all(isinstance(x, (str, int)) for x in value)
    )


def build(cls, config, implementation):
    torch.manual_seed(0)
    config = copy.deepcopy(config)
    return cls._from_config(config, attn_implementation=implementation, dtype=torch.float32).eval()


def eager_models(family):
    """Candidates, smallest first. Their weights are large enough, and far enough from 0, to show any leak."""
    for depth, sizes in _RECIPES:
        with contextlib.suppress(Exception):
            cls, default = (
                getattr(transformers, CLASS_NAMES[family]),
                transformers.AutoConfig.for_model(family),
            )
            config = _shrunk(default, depth, sizes, {})
            config = config if isinstance(config, cls.config_class) else config.get_text_config()
            with torch.device("meta"):
                if build(cls, config, "eager").num_parameters() > MOST_PARAMETERS:
                    continue
            model = build(cls, config, "eager").requires_grad_(False)
            for parameter in model.parameters():
                if parameter.ndim > 1:
                    parameter.normal_(std=parameter[0].numel() ** -0.5)
                else:
                    parameter.add_(0.2 * torch.rand_like(parameter))
            yield model, config


def _find(config, *names, default=None):
    """The first of these fields, in a configuration or in its parts."""
    parts = [
        config,
        *(part for part in vars(config).values() if isinstance(part, transformers.PreTrainedConfig)),
    ]
    values = (getattr(part, name, None) for name in names for part in parts)
    return next((value for value in values if value is not None), default)


def _images(config, batch):
    config = getattr(config, "vision_config", None) or config
    size, patch = _find(config, "image_size", default=64), _find(config, "patch_size", default=16)
    size, channels = (
        (size, size) if isinstance(size, int) else tuple(size),
        _find(config, "num_channels", default=3),
    )
    yield {"pixel_values": (pixels := torch.randn(batch, channels, *size))}
    yield {"pixel_values": pixels, "image_sizes": torch.tensor([size] * batch)}
    yield {"pixel_values": pixels[:, None]}
    frames = torch.randn(batch, _find(config, "num_frames", "frames_per_clip", default=2), channels, *size)
    yield {"pixel_values": frames}
    yield {"pixel_values_videos": frames}
    if isinstance(patch, int):
        grid = torch.tensor([[1, 4, 4]] * batch)
        for depth in {1, _find(config, "temporal_patch_size", default=1)}:
            yield {
                "pixel_values": torch.randn(16 * batch, channels * depth * patch**2),
                "image_grid_thw": grid,
            }


def _sounds(config, batch):
    config = getattr(config, "audio_config", None) or config
    bins = _find(config, "num_mel_bins", "input_feat_per_channel", "feature_projection_input_dim", default=80)
    frames = 2 * _find(config, "max_source_positions", default=32)
    yield {"input_features": torch.randn(batch, bins, frames)}
    yield {"input_features": torch.randn(batch, 64, bins)}
    yield {"input_values": torch.randn(batch, 4000)}
    yield {"input_values": torch.randn(batch, 1, 4000)}
    yield {"input_values": torch.randn(batch, _find(config, "max_length", default=64), bins)}


def _with_placeholders(model, words, media):
    """Makes room in the text for each image's or sound's features."""
    kind = "image" if "pixel_values" in media else "audio"
    features = getattr(model, f"get_{kind}_features", None) or getattr(
        model.base_model, f"get_{kind}_features"
    )
    found = features(**media, return_dict=True).pooler_output
    found = found if isinstance(found, torch.Tensor) else torch.cat(list(found))
    count = found[..., 0].numel() // len(words)
    placeholders = torch.full(
        (len(words), count), _find(model.config, f"{kind}_token_id", f"{kind}_token_index")
    )
    ids = torch.cat([words[:, :4], placeholders, words[:, 4:]], 1)
    types = {"mm_token_type_ids": (ids == placeholders[0, 0]).int()}
    return {"input_ids": ids} | (
        types if types.keys() <= inspect.signature(model.forward).parameters.keys() else {}
    )


def candidate_inputs(model, batch=2):
    """Those with images or sound come first. Most do not fit."""
    torch.manual_seed(0)
    takes = inspect.signature(model.forward).parameters
    words = torch.randint(FIRST_WORD, VOCABULARY, (batch, TOKENS))
    with contextlib.suppress(Exception):  # some models pool at the end of the text
        words[:, -4] = model.config.text_config.eos_token_id
    text = {name: words for name in ("input_ids", "decoder_input_ids") if name in takes}
    with contextlib.suppress(Exception):
        for media in (*_images(model.config, batch), *_sounds(model.config, batch)):
            if next(iter(media)) in takes and all(x.numel() <= LARGEST_INPUT for x in media.values()):
                with contextlib.suppress(Exception):
                    yield text | media | _with_placeholders(model, words, media)
                yield text | media
    yield text
