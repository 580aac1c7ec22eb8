"""A call leaves the thread's CUDA context as it was. These go to the driver, below any framework."""

import ctypes
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import torch
from support import assert_same, qkv

from regard.torch import attention


def driver(function, *arguments):
    assert getattr(ctypes.CDLL("libcuda.so.1"), function)(*arguments) == 0, function


def current_context():
    context = ctypes.c_void_p()
    driver("cuCtxGetCurrent", ctypes.byref(context))
    return context.value


def prepared_call(gpu):
    """One with index tensors, whose results PyTorch can allocate with no call to CUDA."""
    q, k, v = qkv(gpu, torch.bfloat16, queries=200, dim=64)
    lengths = torch.tensor([200, 70], device=gpu)

    def call():
        return attention(q, k, v, seqlens_q=lengths, seqlens_kv=lengths)

    expected = call()
    call()
    torch.cuda.synchronize()
    return call, expected


def test_a_call_runs_in_the_callers_own_context(gpu):
    call, expected = prepared_call(gpu)
    own = ctypes.c_void_p()
    driver("cuCtxCreate_v2", ctypes.byref(own), 0, 0)
    try:
        out = call()
        assert current_context() == own.value
        driver("cuCtxSynchronize")
    finally:
        driver("cuCtxDestroy_v2", own)
    assert_same(out, expected)
    assert_same(call(), expected)


def test_a_new_thread_is_left_with_no_context(gpu):
    call, expected = prepared_call(gpu)
    with ThreadPoolExecutor(1) as pool:
        out, context = pool.submit(lambda: (call(), current_context())).result()
    assert context is None
    assert_same(out, expected)


def test_asking_what_can_run_leaves_no_context_behind(gpu):
    program = """
import ctypes, regard
assert any(backend.device == "cuda:0" for backend in regard.backends())
flags, active = ctypes.c_uint(), ctypes.c_int()
driver = ctypes.CDLL("libcuda.so.1")
assert driver.cuDevicePrimaryCtxGetState(0, ctypes.byref(flags), ctypes.byref(active)) == 0
assert not active.value
"""
    subprocess.run([sys.executable, "-c", program], check=True)
