"""Which inputs of a GPU call are worth copying first. Every input is legal as it is; some are slow."""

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
        # Every kernel reads a bias along its keys, so one that is strided there is slow on any of them.
        slow_anywhere = name == "bias" and not options.backend and _strided_rows(inputs[name])
        others = {other: spec for other, spec in copies.items() if other != name}
        if not slow_anywhere and backend(others) == best:
            copies = others
    return copies


def _reads_cache_once(layout: str, inputs: Mapping[str, Spec]) -> bool:
    """Whether copying k and v would cost more than all of the attention."""
    if "page_table" in inputs:
        return True
    return "s" in layout and inputs["q"].shape[layout.index("s")] <= _DECODE_QUERIES


def _aligned_elements(spec: Spec) -> int:
    return ALIGNMENT // (4 if spec.dtype == "float32" else 2)


def _strided_rows(spec: Spec) -> bool:
    return spec.shape[-1] > 1 and spec.strides[-1] not in (0, 1)


def _awkward(spec: Spec) -> bool:
    if not spec.shape or 0 in spec.shape:
        return False
    unit = _aligned_elements(spec)
    outer = [stride for size, stride in zip(spec.shape[:-1], spec.strides[:-1], strict=True) if size > 1]
    return bool(spec.misalignment) or spec.strides[-1] != 1 or any(s == 0 or s % unit for s in outer)


def _copy(name: str, spec: Spec) -> Spec:
    if name != "bias":
        return Spec(spec.dtype, spec.shape, dense_strides(spec.shape, spec.strides))
    # A broadcast axis stays one, and rows are padded so that each is aligned.
    stored = [size if stride else 1 for size, stride in zip(spec.shape, spec.strides, strict=True)]
    stored[-1] += -stored[-1] % _aligned_elements(spec)
    strides = (new if old else 0 for new, old in zip(dense_strides(stored), spec.strides, strict=True))
    return Spec(spec.dtype, spec.shape, tuple(strides))
