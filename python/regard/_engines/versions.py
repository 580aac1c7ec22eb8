"""Each release of an engine may ask new things of a back end, and one that ignored them would be wrong."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version

from regard._arguments import environment_flag
from regard._frameworks import require

TESTED = {"vllm": ("0.36.0",), "sglang": ("0.5.23",)}


def require_tested(engine: str) -> None:
    """For when the user has chosen Regard."""
    if (complaint := _complaint(engine)) is None:
        return
    if not environment_flag("REGARD_EXPERIMENTAL"):
        raise ImportError(f"{complaint}; set REGARD_EXPERIMENTAL=1 to try it all the same")
    warnings.warn(complaint, stacklevel=2)


@contextmanager
def registering(engine: str) -> Iterator[None]:
    """An engine loads its plug-ins whichever back end it uses, so a release that differs must still start."""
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
