"""A drop-in's errors name its peer's arguments, and not Regard's."""

from collections.abc import Callable, Mapping
from functools import wraps
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
Result = TypeVar("Result")


def rename(error: Exception, names: Mapping[str, str]) -> None:
    """An error for bad input begins with the argument's name. This replaces that name as `names` says."""
    message = str(error)
    for ours, theirs in names.items():
        if message.startswith((f"{ours} ", f"{ours}[")):
            error.args = (theirs + message.removeprefix(ours),)


def renaming(**names: str) -> Callable[[Callable[P, Result]], Callable[P, Result]]:
    """A decorator that applies `rename` to the function's errors. The keywords are Regard's names."""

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
