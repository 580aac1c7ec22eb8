"""Every case by name, and the loop that measures them."""

import platform
import re
import time
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import torch

from bench.measure import (
    compiling,
    derivatives,
    eight_bit,
    eight_bit_errors,
    limits,
    max_logit,
    memory,
    models,
    workloads,
)
from bench.measure.host_time import host_time, inference, new_shape, training
from bench.measure.patterns import PATTERNS, time_pattern
from bench.measure.process import in_new_process
from bench.measure.race import race
from bench.measure.ring import ring_blocks
from bench.measure.serving import STEPS, serve
from bench.records import Record, Results

Cases = dict[str, Callable[[], Record]]

QUICK_PEERS = ["cudnn", "flash2", "efficient"]  # they need no building or compiling
BOUND_BY_MEMORY = ("decode/", "tiny/", "option/bias-bhss", "option/sinks-window")
# Holds Regard, PyTorch's own kernels and the two libraries that it calls to AVX2.
ONLY_AVX2 = {
    "REGARD_CPU_ISA": "avx2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
}


def live_peers(w: workloads.Workload) -> list[str]:
    """Where memory is the limit, any of the quick ones may beat the record on a newer card."""
    return QUICK_PEERS if w.name.startswith(BOUND_BY_MEMORY) else ["cudnn"]


def gpu_cases(peers: Sequence[str]) -> Cases:
    long_causal = partial(memory.causal, 131072, 16, 128, torch.bfloat16, "cuda")
    return {
        **{w.name: partial(race, w, [*live_peers(w), *peers], "cuda") for w in workloads.GPU},
        **{w.name: partial(eight_bit.time_in_8_bits, w, "cuda") for w in eight_bit.WORKLOADS},
        **{p.name: partial(time_pattern, p, "cuda") for p in PATTERNS},
        **{w.name: partial(race, w, ["flash2"], "cuda") for w in (*workloads.TILE, *workloads.TILE_BETWEEN)},
        **{w.name: partial(race, w, [*QUICK_PEERS, *peers], "cuda") for w in workloads.BETWEEN},
        **{w.name: partial(race, w, ["hopper"], "cuda") for w in workloads.SHORT},
        **{f"max-logit/d{dim}": partial(max_logit.with_and_without, 4096, dim, "cuda") for dim in (64, 128)},
        **{
            f"error/{name}": partial(eight_bit_errors.of_model, name, "cuda")
            for name in eight_bit_errors.MODELS
        },
        **{
            f"error/{keys}-keys": partial(eight_bit_errors.of_random_inputs, keys, "cuda")
            for keys in (4096, 131072)
        },
        "memory/causal-128k": partial(memory.extra_memory, long_causal),
        "memory/triangle": partial(memory.extra_memory, partial(memory.triangle, 384, "cuda")),
        "ring/causal-256k": partial(ring_blocks, 262144, 8, "cuda"),
    }


def serving_cases() -> Cases:
    """They need no recorded peer, so any GPU will do."""
    return {
        "limit/copy": limits.gpu_copy,
        **{f"step/{step.name}": partial(serve, step, "cuda") for step in STEPS},
        **{
            f"derivative/{derive.__name__}-{name}": partial(
                derivatives.race_derivative, derive, *call, "cuda"
            )
            for derive in (derivatives.jvp, derivatives.second)
            for name, call in derivatives.SHAPES.items()
        },
        "host/inference": partial(host_time, inference, "cuda"),
        "host/training": partial(host_time, training, "cuda"),
        "host/new-shape": partial(host_time, new_shape, "cuda"),
        "whole/train": partial(models.train, models.SMALL, "cuda"),
        "whole/generate": partial(models.generate, models.SMALL, "cuda"),
        "whole/generate-batch": partial(models.generate_batch, models.BILLION, "cuda"),
        "compile/gate": partial(compiling.first_calls, "cuda"),
    }


def cpu_cases() -> Cases:
    long_causal = partial(memory.causal, 32768, 2, 64, torch.float32, "cpu")
    return {
        **{w.name: partial(race, w, ["torch"], "cpu") for w in workloads.CPU},
        "limit/float32": partial(limits.cpu_peak, torch.float32),
        "limit/bfloat16": partial(limits.cpu_peak, torch.bfloat16),
        "limit/read": limits.cpu_read,
        # In this process, memory that earlier calls have kept could serve it.
        "memory/causal-32k": partial(in_new_process, partial(memory.extra_memory, long_causal)),
        **(avx2_cases() if torch.backends.cpu.get_cpu_capability() == "AVX512" else {}),
    }


def avx2_cases() -> Cases:
    """For a processor that has more than AVX2: how the float32 workloads would run on one that has not."""
    cases: Cases = {w.name: partial(race, w, ["torch"], "cpu") for w in workloads.AVX2}
    cases["limit/avx2"] = partial(limits.cpu_peak, torch.float32)
    return {name: partial(in_new_process, case, **ONLY_AVX2) for name, case in cases.items()}


def devices_here() -> list[str]:
    return ["gpu", "serving", "cpu"] if torch.cuda.is_available() else ["cpu"]


def select(device: str, only: re.Pattern[str], peers: Sequence[str]) -> Cases:
    cases = {"gpu": gpu_cases(peers), "serving": serving_cases(), "cpu": cpu_cases()}[device]
    return {name: case for name, case in cases.items() if only.search(name)}


def describe_machine(device: str) -> tuple[str, str]:
    """Its hardware and its software."""
    software = f"PyTorch {torch.__version__}"
    if device != "cpu":
        major, minor = divmod((torch.backends.cudnn.version() or 0) // 100, 100)
        return torch.cuda.get_device_name(), f"{software}, cuDNN {major}.{minor}"
    facts = dict(re.findall(r"^(.+?)\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
    model = (
        f"{facts['model name']} (family {facts['cpu family']})"
        if "cpu family" in facts
        else platform.machine()
    )
    return f"{model}, {torch.get_num_threads()} threads", software


def summary(results: Results, name: str) -> str:
    races = [f"{r.phase} {r.seconds * 1e3:8.3f} ms, ratio {r.ratio:5.2f}" for r in results.races(name)]
    return "   ".join(races) or str(results.cases[name])


def run(device: str, cases: Cases, folder: Path) -> int:
    """Returns the number of failures. Stored cases that are not run stay, if they are of this machine."""
    path, machine = folder / f"{device}.json", describe_machine(device)
    results = Results.load(path)
    if (results.hardware, results.software) != machine:
        results = Results(*machine)
    print(*machine, sep="; ")
    start = time.perf_counter()
    for number, (name, measure) in enumerate(cases.items(), 1):
        try:
            with warnings.catch_warnings(action="ignore"):  # PyTorch warns of each kernel that it rules out
                results.cases[name] = measure()
        except Exception as error:  # noqa: BLE001 - it is reported, and the other cases still count
            results.cases[name] = {"failed": " ".join(f"{type(error).__name__}: {error}".split())[:200]}
        results.save(path)
        progress = f"[{number:2}/{len(cases)} {time.perf_counter() - start:4.0f} s]"
        print(progress, f"{name:26}", summary(results, name), flush=True)
    return sum("failed" in results.cases[name] for name in cases)
