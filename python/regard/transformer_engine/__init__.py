"""TransformerEngine's attention, under its own names. Each submodule is imported when first used."""

import importlib


def __getattr__(name: str) -> object:
    if name in ("jax", "megatron", "pytorch"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
