"""For the drop-ins whose peers compute in the type that they are given."""

from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

import torch

from regard.torch._private import is_any_autocast_enabled

P = ParamSpec("P")
Result = TypeVar("Result")


def without_autocast(function: Callable[P, Result]) -> Callable[P, Result]:
    @wraps(function)
    def call(*arguments: P.args, **keywords: P.kwargs) -> Result:
        if not is_any_autocast_enabled():
            return function(*arguments, **keywords)
        with torch.autocast("cuda", enabled=False), torch.autocast("cpu", enabled=False):
            return function(*arguments, **keywords)

    return call
