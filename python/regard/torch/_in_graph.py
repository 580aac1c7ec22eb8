"""Dynamo cannot trace into `Transformable`, but the stages after it can. So it is told to leave it whole.

That needs Dynamo, which takes seconds to import, so this module is imported only while compiling.
"""

from typing import Any

import torch

from regard.torch._autograd import Transformable


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def apply(*arguments: Any) -> Any:
    return Transformable.apply(*arguments)
