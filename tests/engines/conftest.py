"""Real engines drive the plug-ins on the CPU. `make test-engines` gives each its own environment."""

import os
import sys
from pathlib import Path

import pytest

# With no device named, vLLM keeps Triton on, whose interpreter then runs its kernels.
os.environ |= {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
os.environ["TORCH_COMPILE_DISABLE"] = "1"  # of their helper functions, which would take minutes
# The engines would otherwise look for this machine's address, and report their use.
os.environ |= {"VLLM_HOST_IP": "127.0.0.1", "SGLANG_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
os.environ |= {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1"}
# Their own processes must find the plug-ins in this folder too.
HERE = Path(__file__).parent
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(HERE), os.environ.get("PYTHONPATH")]))
sys.path.append(str(HERE.parent / "python"))
pytest.register_assert_rewrite("accuracy", "whole_models")


@pytest.fixture(autouse=True)
def _seeded():
    import torch

    torch.manual_seed(0)
