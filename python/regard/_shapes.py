"""Shapes and strides that follow from the roles of a tensor's axes. It needs no data and no framework."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from regard._arguments import ARGUMENTS, GRADIENTS, TANGENTS, Options
from regard._origins import knows_place


class Spec(NamedTuple):
    """A tensor's description, with strides in elements. Only one that is run needs an address."""

    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    device: tuple[str, int] = ("cpu", 0)
    address: int = 0
    owner: object = None


def axes_of(name: str, layout: str, rank: int = 4, paged: bool = False) -> str:
    """The table's letter for each axis of the tensor. Paged k and v get "." for the page and row axes."""
    form, axes = ARGUMENTS[name].form, ARGUMENTS[name].axes
    if form == "tokens" and paged and "j" in axes:
        return ".." + axes[2:]
    if form == "tokens":
        return "".join([axes["bshd".index(axis)] for axis in layout.replace("t", "s")])
    if form == "rows":
        return axes[1:] if layout == "thd" else axes
    return axes[max(len(axes) - rank, 0) :]


def dense_strides(shape: Sequence[int], like: Sequence[int] = ()) -> tuple[int, ...]:
    """Strides with no gaps. The last axis is innermost, and the others nest as those of `like` do."""
    order = list(range(len(shape)))
    places = [axis for axis, stride in enumerate(like[:-1]) if stride != 0]  # a broadcast axis stays put
    for place, axis in zip(places, sorted(places, key=lambda axis: -abs(like[axis])), strict=True):
        order[place] = axis
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis] = step
        step = step * shape[axis]
    return tuple(strides)


def result_spec(name: str, layout: str, inputs: Mapping[str, Spec]) -> Spec:
    """How the native module lays out an output or a gradient, for compilers, whose sizes may be symbolic."""
    like = inputs[GRADIENTS.get(name, "q")]
    shape = like.shape
    if name not in GRADIENTS:
        sizes = dict(zip(axes_of("q", layout), shape, strict=True)) | {"e": inputs["v"].shape[-1], "2": 2}
        shape = tuple(sizes[role] for role in axes_of(name, layout))
    if ARGUMENTS[name].form == "rows":
        return Spec("float32", shape, dense_strides(shape), like.device)
    dtype = "bfloat16" if like.dtype == "float8_e4m3fn" else like.dtype
    return Spec(dtype, shape, dense_strides(shape, like.strides), like.device)


def joined_axes(
    options: Options, shapes: Mapping[str, Sequence[int]], mapped: Collection[str], results: Sequence[str]
) -> dict[str, int] | None:
    """Plans a `vmap` as one launch, in which the mapped axis is folded into the batch axis.

    `shapes` are the inputs' shapes without the mapped axis. The result gives the batch axis of each input and
    result that must be folded; all mapped entries share the other inputs. It is None if a loop is needed.
    """
    layout = options["layout"]
    if knows_place(options, "batch") or layout == "thd":  # packed tokens have no batch
        return None
    # Mapped inputs differ between the entries, and so must an input whose gradient each entry wants.
    distinct = {*mapped, *map(GRADIENTS.get, results)}
    # A tangent keeps its primal's shape, and the two lists of a block-sparse mask have one shape.
    pairs = (*TANGENTS.items(), ("block_indices", "block_mask_indices"))
    distinct.update(*(pair for pair in pairs if distinct.intersection(pair)))
    batch = shapes["q"][layout.index("b")]
    axes = {}
    for name, shape in shapes.items():
        axis = axes_of(name, layout, len(shape), "page_table" in shapes).find("b", 0, len(shape))
        broadcast = axis >= 0 and ARGUMENTS[name].form == "broadcast" and shape[axis] == 1
        if name in distinct and (axis < 0 or (broadcast and batch != 1)):
            return None
        if name in distinct or (axis >= 0 and not broadcast):
            axes[name] = axis
    return axes | {name: axes_of(name, layout).index("b") for name in results}
