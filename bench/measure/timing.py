"""Times steps against each other."""

import statistics
import time
from collections.abc import Callable, Mapping

import torch

ROUNDS = 7
BURST_SECONDS = 0.02
Step = Callable[[], object]


def seconds_per_call(step: Step, calls: int, device: str) -> float:
    if device == "cpu":
        start = time.perf_counter()
        for _ in range(calls):
            step()
        return (time.perf_counter() - start) / calls
    begin, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(12_000_000)  # lets the host queue its launches, so only the GPU's time counts
    begin.record()
    for _ in range(calls):
        step()
    end.record()
    end.synchronize()
    return float(begin.elapsed_time(end)) / 1e3 / calls


def rounded(figure: float) -> float:
    return float(f"{figure:.5g}")


def median_seconds(steps: Mapping[str, Step], device: str, most_calls: int = 20) -> dict[str, float]:
    """The steps take turns, so that a drifting clock hits all alike."""
    once = {name: seconds_per_call(step, 1, device) for name, step in steps.items()}
    calls = {name: max(1, min(most_calls, int(BURST_SECONDS / seconds))) for name, seconds in once.items()}
    names = list(steps)
    times: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(ROUNDS):
        first = turn % len(names)
        for name in names[first:] + names[:first]:
            times[name].append(seconds_per_call(steps[name], calls[name], device))
    return {name: rounded(statistics.median(times[name])) for name in names}
