"""A drop-in's errors name its peer's arguments, and not Regard's."""

import re
from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
Result = TypeVar("Result")


def renaming(**names: str) -> Callable[[Callable[P, Result]], Callable[P, Result]]:
    """A decorator that replaces these words in the errors of bad input."""

    def decorate(function: Callable[P, Result]) -> Callable[P, Result]:
        @wraps(function)
        def call(*arguments: P.args, **keywords: P.kwargs) -> Result:
            try:
                return function(*arguments, **keywords)
            except (TypeError, ValueError) as error:
                error.args = (re.sub(r"\w+", lambda word: names.get(word[0], word[0]), str(error)),)
                raise

        return call

    return decorate
