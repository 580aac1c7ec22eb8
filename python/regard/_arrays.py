"""Forward and backward on NumPy and DLPack arrays, with no framework."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from regard._arguments import GRADIENTS, OUTPUTS, RESULT_TYPES, Options, choice, read_keywords
from regard._dlpack import allocate, export
from regard._native import run


@dataclass(frozen=True, eq=False)
class Outputs:
    """What `forward` computed. It also holds on to the call's arguments, for `backward`."""

    out: Any
    lse: Any
    _options: Options = field(repr=False)
    _saved: Mapping[str, Any] = field(repr=False)

    def __iter__(self) -> Iterator[Any]:
        """So that `out, lse = forward(...)` works."""
        return iter((self.out, self.lse))


class Gradients(NamedTuple):
    """Each has the shape and type of its input, and is None unless it was asked for."""

    dq: Any = None
    dk: Any = None
    dv: Any = None
    dbias: Any = None
    dsinks: Any = None
    drelative_bias: Any = None
    dscore_floats: Any = None


def forward(q: Any, k: Any, v: Any, *, out: Any = None, stream: int = 0, **keywords: Any) -> Outputs:
    """Fused attention on arrays that are read in place. The results come from the library that q comes from.

    The keywords are those of `regard.torch.attention`, but dropout needs `rng_state`: two int64 values.
    `out` must not overlap an input. On a GPU, `stream` is the handle of the stream that the arrays' library
    is working on.
    """
    options, inputs = read_keywords(q, k, v, keywords)
    if options["dropout_p"] and "rng_state" not in inputs:
        raise ValueError(f"dropout_p is {options['dropout_p']}, which needs rng_state: two int64 values")
    given = {} if out is None else {"out": out}
    made = tuple(name for name in OUTPUTS if name not in given)
    results = given | _run("forward", options, inputs | given, made, stream)
    lse = results.pop("lse")
    return Outputs(results["out"], lse, options, inputs | results)


def backward(
    outputs: Outputs, dout: Any, dlse: Any = None, *, wrt: Collection[str] | None = None, stream: int = 0
) -> Gradients:
    """The gradients of the call that gave `outputs`, whose arrays must not have changed since.

    `wrt` names the inputs whose gradients to compute. By default it is all that have one.
    """
    if not isinstance(outputs, Outputs):
        raise TypeError(f"outputs has type {type(outputs).__name__}; it must be what regard.forward returned")
    learnable = tuple(name for name in GRADIENTS.values() if name in outputs._saved)
    wanted = learnable if wrt is None else (wrt,) if isinstance(wrt, str) else tuple(wrt)
    for name in wanted:
        choice("a name in wrt", name, learnable)
    results = tuple(gradient for gradient, name in GRADIENTS.items() if name in wanted)
    inputs = {**outputs._saved, "dout": dout} | ({} if dlse is None else {"dlse": dlse})
    return Gradients(**_run("backward", outputs._options, inputs, results, stream))


def _run(
    operation: str, options: Options, inputs: Mapping[str, Any], names: tuple[str, ...], stream: int
) -> dict[str, Any]:
    """Runs one operation, and returns the results called `names` as arrays of q's library."""
    arrays = []

    def make(shape: tuple[int, ...], strides: tuple[int, ...], dtype: str) -> object:
        arrays.append(allocate(inputs["q"], dtype, shape))
        return export("a result", arrays[-1], stream)

    exported = {
        name: export(name, array, stream, written=operation == "forward" and name in OUTPUTS)
        for name, array in inputs.items()
    }
    run(operation, options, exported, names, make, RESULT_TYPES, 0, stream, None)
    return dict(zip(names, arrays, strict=False))  # the workspace is made last
