"""Real diffusers models under `patch`, beside their stock results."""

import pytest
import torch
from diffusers import FluxTransformer2DModel, PixArtTransformer2DModel

from regard.torch import patch


def flux():
    """Joint attention over text and image, by diffusers' dispatcher."""
    sizes = {
        "in_channels": 4,
        "joint_attention_dim": 16,
        "pooled_projection_dim": 16,
        "axes_dims_rope": [4, 6, 6],
    }
    model = FluxTransformer2DModel(
        num_layers=1, num_single_layers=1, attention_head_dim=16, num_attention_heads=2, **sizes
    )
    inputs = {"hidden_states": torch.randn(2, 12, 4), "encoder_hidden_states": torch.randn(2, 5, 16)}
    inputs |= {"pooled_projections": torch.randn(2, 16), "timestep": torch.rand(2)}
    return model, inputs | {"img_ids": torch.rand(12, 3), "txt_ids": torch.rand(5, 3)}


def pixart():
    """Self-attention, and cross-attention to padded text, by the older processors."""
    sizes = {"cross_attention_dim": 32, "sample_size": 8, "use_additional_conditions": False}
    model = PixArtTransformer2DModel(num_layers=1, attention_head_dim=16, num_attention_heads=2, **sizes)
    inputs = {"hidden_states": torch.randn(2, 4, 8, 8), "encoder_hidden_states": torch.randn(2, 5, 32)}
    mask = (torch.arange(5) < torch.tensor([[3], [5]])).float()
    return model, inputs | {"timestep": torch.tensor([3, 70]), "encoder_attention_mask": mask}


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("build", [flux, pixart])
def test_results_and_gradients(device, build, checkpointing):
    model, inputs = build()
    model, inputs = model.to(device), {name: tensor.to(device) for name, tensor in inputs.items()}
    if checkpointing:
        model.enable_gradient_checkpointing()

    def with_gradients(out):
        return out, torch.autograd.grad(out.square().mean(), list(model.parameters()))

    with torch.backends.cudnn.flags(enabled=False):  # its convolutions would round to TF32
        expected = with_gradients(model(**inputs).sample)
        with patch(strict=True) as counts:
            out = model(**inputs).sample
        torch.testing.assert_close(with_gradients(out), expected)
    assert counts.served == 2
