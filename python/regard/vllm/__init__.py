"""Regard as vLLM's attention back ends REGARD and REGARD_MLA. vLLM finds `register` by its entry point."""

from importlib import import_module

from regard._engines.versions import registering, require_tested

_MODULES = {"RegardBackend": "_backend", "RegardMLABackend": "_latent", "RegardMLAPrefillBackend": "_latent"}


def register() -> None:
    with registering("vllm"):
        from vllm.v1.attention.backends.mla.prefill import registry as prefill
        from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

        if "REGARD" not in AttentionBackendEnum.__members__:
            register_backend("REGARD", f"{__name__}.RegardBackend")
            register_backend("REGARD_MLA", f"{__name__}.RegardMLABackend")
            prefill.register_mla_prefill_backend("REGARD", f"{__name__}.RegardMLAPrefillBackend")


def __getattr__(name: str) -> object:
    """vLLM looks a class up here once the user has chosen it."""
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    require_tested("vllm")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
