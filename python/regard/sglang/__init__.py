"""Regard as SGLang's attention back end `regard`. SGLang finds `register` by its entry point."""

from typing import Any

from regard._engines.versions import registering, require_tested


def register() -> None:
    with registering("sglang"):
        from sglang.srt.arg_groups import choices
        from sglang.srt.layers.attention.attention_registry import (
            ATTENTION_BACKENDS,
            register_attention_backend,
        )

        if "regard" not in ATTENTION_BACKENDS:
            register_attention_backend("regard")(_create)
            choices.add_attention_backend_choices(["regard"])
            choices.add_deterministic_attention_backend_choices(["regard"])


def _create(runner: Any) -> Any:
    require_tested("sglang")
    from regard.sglang._backend import RegardBackend

    return RegardBackend(runner)
