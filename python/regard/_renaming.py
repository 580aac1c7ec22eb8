"""A drop-in's errors name its peer's arguments, and not Regard's."""

from collections.abc import Callable, Mapping
from functools import wraps
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
Result = TypeVar("Result")


def rename(error: Exception, names: Mapping[str, str]) -> None:
    """Replaces the name with which an error of bad input begins."""
    message = str(error)
    for ours, theirs in names.items():
        if message.startswith((f"{ours} ", f"{ours}[")):
            error.args = (theirs + message.removeprefix(ours),)


def renaming(**names: str) -> Callable[[Callable[P, Result]], Callable[P, Result]]:
    def decorate(function: Callable[P, Result]) -> Callable[P, Result]:
        @wraps(function)
        def call(*arguments: P.args, **keywords: P.kwargs) -> Result:
            try:
                return function(*arguments, **keywords)
            except (TypeError, ValueError) as error:
                rename(error, names)
                raise

        return call

    return decorate
