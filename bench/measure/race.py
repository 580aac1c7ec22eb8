"""Checks and times Regard and its peers on one workload."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from bench.measure import contenders
from bench.measure.contenders import PEERS, Call, Unsupported
from bench.measure.expected import Expected
from bench.measure.timing import Step, median_seconds
from bench.measure.workloads import Inputs, Workload, make_inputs, work
from bench.records import Record


@contextmanager
def determinism(wanted: bool) -> Iterator[None]:
    torch.use_deterministic_algorithms(wanted)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def checked_passes(w: Workload, x: Inputs, forward: Call, expected: Expected) -> dict[str, Step]:
    """Raises where the contender is wrong, or does not repeat when it must."""
    out = forward()
    if not w.backward:
        expected.check([out])
        return {"forward": forward}

    def backward() -> Sequence[torch.Tensor]:
        return torch.autograd.grad(out, x.leaves(), x.dout, retain_graph=True)

    gradients = backward()
    if w.deterministic and not all(map(torch.equal, gradients, backward())):
        raise ValueError("gradients differ between runs")
    expected.check([out, *gradients[:3]])
    return {"forward": forward, "backward": backward}


def race(w: Workload, peers: Sequence[str], device: str) -> Record:
    x = make_inputs(w, device)
    expected = Expected(w, x)
    with determinism(w.deterministic):
        passes = {"regard": checked_passes(w, x, contenders.regard(w, x), expected)}
        for peer in peers:
            try:
                passes[peer] = checked_passes(w, x, PEERS[peer](w, x), expected)
            except Unsupported:
                continue
            except (ImportError, RuntimeError, ValueError) as error:
                if "No available kernel" not in str(error):
                    print(f"{w.name} leaves out {peer}: {error}")
        timed = {
            phase: {
                "work": work(w, x, phase),
                "seconds": median_seconds({name: steps[phase] for name, steps in passes.items()}, device),
            }
            for phase in passes["regard"]
        }
    return {"sizes": w.sizes(), "passes": timed}
