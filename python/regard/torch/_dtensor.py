"""The operators on DTensors. Each rank computes its own batch entries or heads, and gathers all else."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from regard._arguments import ARGUMENTS, GRADIENTS
from regard._origins import at_origin
from regard._shapes import axes_of
from regard.torch._operators import OPERATORS, Operator

Roles = list[str | None]
"""What each dimension of the mesh splits: "b", "h" or nothing."""


def _run(
    operator: Operator, _: type, function: Any, types: Any, arguments: Any, keywords: Any
) -> list[Tensor]:
    """Redistributes the inputs, runs the operator on this rank's shards, and returns DTensors."""
    options, tensors, results = operator.unflatten(arguments)
    mesh = next(tensor.device_mesh for tensor in tensors.values() if isinstance(tensor, DTensor))
    axes = {name: _axes(name, t, options["layout"], "page_table" in tensors) for name, t in tensors.items()}
    roles = _choose_roles(mesh, tensors, axes)

    local = {name: _shard(t.detach(), mesh, _placements(axes[name], roles)) for name, t in tensors.items()}
    options = at_origin(options, *_origin(mesh, roles, local["q"], axes["q"]))
    if options["dropout_p"]:  # ranks may have drawn different states, so all take the first rank's
        states = DTensor.from_local(local["rng_state"], mesh, [Shard(0)] * mesh.ndim)
        local["rng_state"] = states.full_tensor()[:2]

    def whole(name: str, part: Tensor) -> Tensor:
        if name not in GRADIENTS:
            return DTensor.from_local(part, mesh, _placements(axes_of(name, options["layout"]), roles))
        gradient = DTensor.from_local(part, mesh, _placements(axes[GRADIENTS[name]], roles, Partial()))
        return gradient if isinstance(tensors[GRADIENTS[name]], DTensor) else gradient.full_tensor()

    return list(map(whole, results, function(*operator.flatten(options, local, results))))


def _axes(name: str, tensor: Tensor, layout: str, paged: bool) -> str:
    """The table's letter for each axis, or "." for one that all batch entries or heads share."""
    broadcasts = ARGUMENTS[name].form == "broadcast"
    return "".join(
        "." if size == 1 and (broadcasts or axis == "g") else axis
        for axis, size in zip(axes_of(name, layout, tensor.dim(), paged), tensor.shape, strict=False)
    )


def _axis(axes: str, role: str) -> int:
    """The axis that the role splits, or -1. Key-value heads go with their query heads."""
    return axes.replace("g", "h").find(role)


def _choose_roles(mesh: DeviceMesh, tensors: dict[str, Tensor], axes: dict[str, str]) -> Roles:
    """Keeps a sharding of q, k or v by batch or by head, if every tensor with that axis splits evenly."""

    def splits(role: str, ways: int) -> bool:
        sizes = {n: t.shape[axis] for n, t in tensors.items() if (axis := _axis(axes[n], role)) >= 0}
        agree = all(size == sizes.get("q") for name, size in sizes.items() if role in axes[name])
        return "q" in sizes and agree and all(size % ways == 0 for size in sizes.values())

    def role_of(dim: int, roles: Roles) -> str | None:
        for name in "qkv":
            tensor = tensors[name]
            if isinstance(tensor, DTensor) and type(placement := tensor.placements[dim]) is Shard:
                for role in "bh":
                    ways = math.prod(mesh.size(d) for d, r in enumerate([*roles, role]) if r == role)
                    if placement.dim == _axis(axes[name], role) and splits(role, ways):
                        return role
        return None

    roles: Roles = []
    for dim in range(mesh.ndim):
        roles.append(role_of(dim, roles))
    return roles


def _placements(axes: str, roles: Roles, shared: Placement = Replicate()) -> list[Placement]:  # noqa: B008
    """A tensor's placement on each dimension of the mesh. It is `shared` where it lacks the split axis."""
    return [
        Replicate() if role is None else Shard(axis) if (axis := _axis(axes, role)) >= 0 else shared
        for role in roles
    ]


def _shard(tensor: Tensor, mesh: DeviceMesh, placements: list[Placement]) -> Tensor:
    """This rank's part under `placements`. A plain tensor counts as replicated."""
    whole = tensor if isinstance(tensor, DTensor) else DTensor.from_local(tensor, mesh)
    return whole.redistribute(mesh, placements).to_local()


def _origin(mesh: DeviceMesh, roles: Roles, q: Tensor, axes: str) -> tuple[int, int]:
    """This rank's first batch entry and head."""
    starts = {"b": 0, "h": 0}
    for dim, role in enumerate(roles):
        if role is not None:
            starts[role] = (
                starts[role] * mesh.size(dim) + mesh.get_local_rank(dim) * q.shape[axes.index(role)]
            )
    return starts["b"], starts["h"]


for _name, _operator in OPERATORS.items():
    torch.library.register_torch_dispatch(f"regard::{_name}", DTensor, partial(_run, _operator))
