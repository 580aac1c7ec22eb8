"""Regard as vLLM's attention back ends REGARD and REGARD_MLA. vLLM finds `register` by its entry point."""

from importlib import import_module
from typing import Any

from regard._engines.versions import registering, require_tested

_MODULES = {"RegardBackend": "_backend", "RegardMLABackend": "_latent", "RegardMLAPrefillBackend": "_latent"}


def register() -> None:
    with registering("vllm"):
        from vllm.v1.attention.backends.mla.prefill.registry import MLAPrefillBackendEnum
        from vllm.v1.attention.backends.registry import AttentionBackendEnum

        _member(AttentionBackendEnum, "REGARD", "RegardBackend")
        _member(AttentionBackendEnum, "REGARD_MLA", "RegardMLABackend")
        _member(MLAPrefillBackendEnum, "REGARD", "RegardMLAPrefillBackend")


def _member(backends: Any, name: str, class_name: str) -> Any:
    """The member `name` of one of vLLM's enums of back ends. It is added if it is missing."""
    if name not in backends.__members__:
        member = backends.register(name, f"{__name__}.{class_name}")
        # vLLM's workers unpickle their configuration before they load plug-ins, so unpickling must register.
        member.__reduce_ex__ = lambda protocol: (_member, (backends, name, class_name))
    return backends[name]


def __getattr__(name: str) -> object:
    """vLLM looks a class up here once the user has chosen it."""
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    require_tested("vllm")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
