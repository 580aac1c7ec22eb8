"""Forward and backward on NumPy and DLPack arrays, with no framework."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Unpack

from regard._call import Call
from regard._dlpack import allocate, memory_of
from regard._keywords import Keywords, split_keywords
from regard._options import Options, choice
from regard._tensors import GRADIENTS, require_one_device, result_spec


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


def forward(q: Any, k: Any, v: Any, *, stream: int = 0, **keywords: Unpack[Keywords[Any]]) -> Outputs:
    """Fused attention on arrays that are read in place. The results come from the library that q comes from.

    The keywords are those of `regard.torch.attention`, but dropout needs `rng_state`: two int64 values.
    On a GPU, `stream` is the handle of the stream that the arrays' library is working on.
    """
    options, inputs = split_keywords(q, k, v, keywords)
    if options.dropout_p and "rng_state" not in inputs:
        raise ValueError(f"dropout_p is {options.dropout_p}, which needs rng_state: two int64 values")
    out, lse, stats = _run(options, inputs, ("out", "lse", "stats"), stream)
    return Outputs(out, lse, options, inputs | {"out": out, "stats": stats})


def backward(
    outputs: Outputs, dout: Any, dlse: Any = None, *, wrt: Collection[str] | None = None, stream: int = 0
) -> Gradients:
    """The gradients of the call that gave `outputs`, whose arrays must not have changed since.

    `wrt` names the inputs whose gradients to compute. By default it is q, k and v, and bias and sinks where
    they were given.
    """
    if not isinstance(outputs, Outputs):
        raise TypeError(f"outputs has type {type(outputs).__name__}; it must be what regard.forward returned")
    learnable = tuple(name for name in GRADIENTS.values() if name in outputs._saved)
    wanted = learnable if wrt is None else (wrt,) if isinstance(wrt, str) else tuple(wrt)
    for name in wanted:
        choice("a name in wrt", name, learnable)
    results = [gradient for gradient, name in GRADIENTS.items() if name in wanted]
    inputs = {**outputs._saved, "dout": dout} | ({} if dlse is None else {"dlse": dlse})
    return Gradients(**dict(zip(results, _run(outputs._options, inputs, results, stream), strict=True)))


def _run(options: Options, inputs: Mapping[str, Any], names: Sequence[str], stream: int) -> list[Any]:
    q = inputs["q"]
    memories = {name: memory_of(name, array, stream) for name, array in inputs.items()}
    require_one_device({name: "{}:{}".format(*memory.device) for name, memory in memories.items()})
    device = memories["q"].device
    if device[0] != "cpu" and hasattr(q, "block_until_ready"):
        raise TypeError("q is a JAX array on a GPU, whose streams are hidden; use regard.jax.attention")
    specs = {name: memory.spec for name, memory in memories.items()}
    wanted = {name: result_spec(name, options.layout, specs) for name in names}
    Call(device, options, specs | wanted).plan()  # bad input is refused before anything is allocated

    results = {name: allocate(q, spec.dtype, spec.shape) for name, spec in wanted.items()}
    memories |= {name: memory_of(name, array, stream) for name, array in results.items()}
    call = Call(device, options, {name: memory.spec for name, memory in memories.items()})
    size = call.plan().workspace_bytes
    workspace = memory_of("workspace", allocate(q, "uint8", (size,)), stream)
    call.run([memory.address for memory in memories.values()], workspace.address, size, stream)
    return list(results.values())
