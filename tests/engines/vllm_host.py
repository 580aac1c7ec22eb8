"""Lets vLLM's wheel for CUDA run with no GPU, as a platform plug-in.

It is vLLM's CPU platform, whose model runner is the GPU's, with Triton's interpreter for that runner's
kernels. But it chooses an attention back end as the CUDA platform does; the CPU's ignores the user's choice.
"""


def platform():
    return "vllm_platform.HostPlatform"
