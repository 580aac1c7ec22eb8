"""What the hardware can do at best: the figures beside which the kernels' are read."""

import ctypes
import os
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import torch

from bench.measure.timing import median_seconds
from bench.records import ROOT, Record
from regard.torch import explain

FAR_BEYOND_CACHES = 1 << 30  # bytes


def instruction_set(dtype: torch.dtype) -> str:
    q = torch.zeros(1, 1, 1, 1, dtype=dtype)
    return str(explain(q, q, q, backend="cpu").kernel).split()[0]


@cache
def loops_for(isa: str) -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "limits.so")
        flags = ["-std=c++20", "-O2", "-march=native", "-fopenmp", "-shared", "-fPIC", "-Iinclude", "-Isrc"]
        flags += [f"-DREGARD_ISA={isa}", f'-DREGARD_ISA_HEADER="arch/simd/{isa}.hpp"']
        source = Path(__file__).with_suffix(".cpp")
        subprocess.run([os.environ.get("CXX", "c++"), *flags, source, "-o", library], cwd=ROOT, check=True)
        loops = ctypes.CDLL(str(library))
    loops.multiply_in_registers.argtypes = (ctypes.c_int, ctypes.c_int64, ctypes.c_int)
    loops.multiply_in_registers.restype = ctypes.c_int64
    loops.read_memory.argtypes = (ctypes.c_int, ctypes.c_void_p, ctypes.c_int64)
    return loops


def cpu_peak(dtype: torch.dtype) -> Record:
    isa = instruction_set(dtype)

    def multiply() -> int:
        return int(loops_for(isa).multiply_in_registers(torch.get_num_threads(), 5_000_000, 0))

    return {"isa": isa, "work": multiply(), "seconds": median_seconds({"peak": multiply}, "cpu")["peak"]}


def cpu_read() -> Record:
    loops, data = loops_for(instruction_set(torch.float32)), torch.ones(FAR_BEYOND_CACHES // 4)

    def read() -> None:
        loops.read_memory(torch.get_num_threads(), data.data_ptr(), data.numel())

    return {"work": data.nbytes, "seconds": median_seconds({"read": read}, "cpu")["read"]}


def gpu_copy() -> Record:
    """Counts the bytes read and the bytes written."""
    source, target = torch.ones(2, FAR_BEYOND_CACHES // 4, device="cuda")
    seconds = median_seconds({"copy": lambda: target.copy_(source)}, "cuda")["copy"]
    return {"work": 2 * source.nbytes, "seconds": seconds}
