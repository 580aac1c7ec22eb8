"""See vllm_host.py. vLLM cannot be imported while it is still looking for a platform."""

import inspect

import torch
from triton.runtime.interpreter import InterpretedFunction
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import DeviceCapability

# The only compiled operator that the CPU's worker insists on. It binds memory to a NUMA node.
torch.library.custom_op(
    "_C::init_cpu_memory_env", lambda nodes: None, mutates_args=(), schema="(int[] nodes) -> ()"
)

# vLLM asks a kernel for this, which only compiled ones have.
InterpretedFunction.constexprs = property(
    lambda kernel: [
        n
        for n, p in enumerate(inspect.signature(kernel.fn).parameters.values())
        if "constexpr" in str(p.annotation)
    ]
)


class HostPlatform(CpuPlatform):
    @classmethod
    def check_and_update_config(cls, vllm_config):
        """The CPU's own kernels for latent attention take no chunks, but a GPU's do."""
        scheduler = vllm_config.scheduler_config
        kept = scheduler.enable_chunked_prefill, scheduler.max_num_batched_tokens
        super().check_and_update_config(vllm_config)
        scheduler.enable_chunked_prefill, scheduler.max_num_batched_tokens = kept

    @classmethod
    def get_attn_backend_cls(cls, selected_backend, attn_selector_config, num_heads=None):
        backend = selected_backend.get_class()
        reasons = backend.validate_configuration(
            device_capability=DeviceCapability(9, 0), **attn_selector_config._asdict()
        )
        if reasons:
            raise ValueError(f"{selected_backend.name} is not valid for this configuration: {reasons}")
        return ".".join(backend.full_cls_name())

    @classmethod
    def get_mla_prefill_backend_cls(cls, mla_selector_config):
        from vllm.config import get_current_vllm_config

        return get_current_vllm_config().attention_config.mla_prefill_backend.get_class()
