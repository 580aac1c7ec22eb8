"""Programs saved by `jax.export` run on every later release.

Each folder in `exported` holds programs in one form of the custom call, which the first release with that
form saved on a CPU. Beside each are its inputs and then its results: out, lse and every gradient.
"""

from functools import partial
from pathlib import Path

import jax
import numpy as np
import pytest
from jax_support import assert_alike, qkv, saved, saved_and_loaded, with_gradients

import regard.jax._launch
from regard.jax import attention

PROGRAMS = sorted(Path(__file__).parent.glob("exported/jax-*/*.jax"))


@pytest.mark.parametrize("path", PROGRAMS, ids=lambda path: f"{path.parent.name}-{path.stem}")
@pytest.mark.parametrize("on_a_mesh", [False, True])
def test_saved_programs_give_the_same_results(path, on_a_mesh):
    program = jax.export.deserialize(bytearray(path.read_bytes()))
    arrays, count = list(np.load(path.with_suffix(".npz")).values()), len(program.in_avals)
    side = 2 if on_a_mesh or program.nr_devices > 1 else 1
    mesh = jax.sharding.Mesh(np.reshape(jax.devices("cpu"), (2, 2))[:side, :side], ("data", "model"))
    inputs = jax.device_put(arrays[:count], jax.NamedSharding(mesh, jax.P()))
    assert_alike(jax.jit(program.call)(*inputs), arrays[count:])


def test_only_a_program_that_is_not_exported_may_be_captured():
    run = jax.jit(attention)
    assert "@regard_capturable(" in run.lower(**qkv()).as_text()
    exported = jax.export.deserialize(saved(attention, *qkv().values()))
    assert "@regard_capturable(" not in exported.mlir_module()


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_a_program_runs_where_its_workspace_has_become_too_small(platform, monkeypatch):
    ids = np.arange(2 * 19).reshape(2, 19) // 7
    arrays = qkv(keys=19) | {"segment_ids_q": ids, "segment_ids_kv": ids}
    run = with_gradients(partial(attention, causal=True))
    needed, workspace_bytes = [], regard.jax._launch._workspace_bytes
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(
            regard.jax._launch, "_workspace_bytes", lambda *call: needed.append(workspace_bytes(*call)) or 0
        )
        loaded = jax.jit(saved_and_loaded(run, arrays, platform=platform))
    assert max(needed) > 0
    for _ in range(3):
        assert_alike(loaded(arrays), run(arrays))
