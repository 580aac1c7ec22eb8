"""Which inputs of a GPU call are worth copying first. Every input is legal as it is; some are slow."""

import math
from collections.abc import Mapping

from regard._abi import Unsupported
from regard._call import Call
from regard._options import Options
from regard._tensors import ALIGNMENT, Spec, dense_strides

_TILED = ("q", "k", "v", "out", "dout", "bias")
_DECODE_QUERIES = 16


def choose_copies(
    device: tuple[str, int], options: Options, inputs: Mapping[str, Spec], results: Mapping[str, Spec]
) -> dict[str, Spec]:
    """The fewest copies that get the best back end, each with the description of its copy."""

    def backend(copies: Mapping[str, Spec]) -> bytes | None:
        try:
            return bytes(Call(device, options, {**inputs, **copies, **results}).plan().backend)
        except Unsupported:
            return None

    if device[0] == "cpu":
        return {}
    copies = {name: _copy(name, inputs[name]) for name in _TILED if name in inputs and _awkward(inputs[name])}
    if not copies:
        return {}
    if _reads_cache_once(options.layout, inputs) and backend({}):
        copies = {name: spec for name, spec in copies.items() if name not in ("k", "v")}
    best = backend(copies)
    for name in list(copies):
        others = {other: spec for other, spec in copies.items() if other != name}
        if not (name == "bias" and _slow_bias(best, options.layout, inputs)) and backend(others) == best:
            copies = others
    return copies


def _slow_bias(backend: bytes | None, layout: str, inputs: Mapping[str, Spec]) -> bool:
    """Every kernel reads a bias along its keys, and hopper's copy engine needs aligned rows too."""
    bias = inputs["bias"]
    if backend is None or bias.shape[-1] == 1 or bias.strides[-1] == 0:
        return False
    if bias.strides[-1] != 1:
        return True
    return (
        backend == b"hopper"
        and _unaligned(bias)
        and _shared(bias, layout, inputs)
        and not _decodes(layout, inputs)
    )


def _shared(bias: Spec, layout: str, inputs: Mapping[str, Spec]) -> bool:
    """Whether batch entries or heads share it, so that a copy costs little beside reading it for each."""
    sizes = dict(zip(layout, inputs["q"].shape, strict=True))
    batch = inputs["cu_seqlens_q"].shape[0] - 1 if layout == "thd" else sizes["b"]
    return math.prod(_stored_shape(bias)[:-2]) < batch * sizes["h"]


def _reads_cache_once(layout: str, inputs: Mapping[str, Spec]) -> bool:
    """Whether copying k and v would cost more than all of the attention."""
    return "page_table" in inputs or _decodes(layout, inputs)


def _decodes(layout: str, inputs: Mapping[str, Spec]) -> bool:
    return "s" in layout and inputs["q"].shape[layout.index("s")] <= _DECODE_QUERIES


def _aligned_elements(spec: Spec) -> int:
    return ALIGNMENT // (4 if spec.dtype == "float32" else 2)


def _stored_shape(spec: Spec) -> list[int]:
    return [size if stride else 1 for size, stride in zip(spec.shape, spec.strides, strict=True)]


def _outer_strides(spec: Spec) -> list[int]:
    return [stride for size, stride in zip(spec.shape[:-1], spec.strides[:-1], strict=True) if size > 1]


def _unaligned(spec: Spec) -> bool:
    return bool(spec.misalignment) or any(stride % _aligned_elements(spec) for stride in _outer_strides(spec))


def _awkward(spec: Spec) -> bool:
    if not spec.shape or 0 in spec.shape:
        return False
    return _unaligned(spec) or spec.strides[-1] != 1 or 0 in _outer_strides(spec)


def _copy(name: str, spec: Spec) -> Spec:
    if name != "bias":
        return Spec(spec.dtype, spec.shape, dense_strides(spec.shape, spec.strides))
    # A broadcast axis stays one, and rows are padded so that each is aligned.
    stored = _stored_shape(spec)
    stored[-1] += -stored[-1] % _aligned_elements(spec)
    strides = (new if old else 0 for new, old in zip(dense_strides(stored), spec.strides, strict=True))
    return Spec(spec.dtype, spec.shape, tuple(strides))
