"""Checks an engine's release. A new one may pass a back end options that the plug-in would ignore."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version

from regard._arguments import environment_flag
from regard._frameworks import require

TESTED = {"vllm": ("0.36.0",), "sglang": ("0.5.23",)}


def require_tested(engine: str) -> None:
    """Refuses an untested release, or warns under REGARD_EXPERIMENTAL. Call it once Regard is chosen."""
    if (complaint := _complaint(engine)) is None:
        return
    if not environment_flag("REGARD_EXPERIMENTAL"):
        raise ImportError(f"{complaint}; set REGARD_EXPERIMENTAL=1 to try it all the same")
    warnings.warn(complaint, stacklevel=2)


@contextmanager
def registering(engine: str) -> Iterator[None]:
    """Turns a failure to register with an untested release into a warning.

    An engine loads every plug-in whichever back end it uses, and must still start.
    """
    complaint = _complaint(engine)
    try:
        yield
    except (ImportError, AttributeError, TypeError) as error:
        if complaint is None:
            raise
        warnings.warn(f"{complaint}, with which it cannot register: {error}", stacklevel=3)


def _complaint(engine: str) -> str | None:
    require(engine, f"regard.{engine}")
    found = version(engine)
    if re.split(r"\+|\.post", found)[0] in TESTED[engine]:
        return None
    return f"regard.{engine} is tested with {engine} {' and '.join(TESTED[engine])}, and this is {found}"
