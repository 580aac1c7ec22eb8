"""A drop-in's errors name its peer's arguments, and not Regard's."""

from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
Result = TypeVar("Result")


def renaming(**names: str) -> Callable[[Callable[P, Result]], Callable[P, Result]]:
    """A decorator that replaces the name with which an error of bad input begins."""

    def decorate(function: Callable[P, Result]) -> Callable[P, Result]:
        @wraps(function)
        def call(*arguments: P.args, **keywords: P.kwargs) -> Result:
            try:
                return function(*arguments, **keywords)
            except (TypeError, ValueError) as error:
                message = str(error)
                for ours, theirs in names.items():
                    if message.startswith((f"{ours} ", f"{ours}[")):
                        error.args = (theirs + message.removeprefix(ours),)
                raise

        return call

    return decorate
