"""Comparing a transformers model on Regard with the same model on its eager attention."""

import torch
from support import fixed_dout
from transformers.masking_utils import AttentionMaskInterface, eager_mask

import regard.transformers

regard.transformers.register()
# Eager attention takes its softmax in float32, where a float64 model's mask would overflow into NaN.
AttentionMaskInterface.register("eager", lambda **given: eager_mask(**given | {"dtype": torch.float32}))


def padded(lengths, side):
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
    return mask.flip(1) if side == "left" else mask


def both_ways(model, function):
    """The function's result with Regard, and with eager attention."""
    results = []
    for implementation in ("regard", "eager"):
        model.set_attn_implementation(implementation)
        results.append(function())
    return results


def assert_matches_eager(model, inputs, mask=None):
    """In the outputs at real tokens and in all gradients. `mask` is one that does not pad those outputs.

    As in the accuracy rule, the error against float64 is at most twice eager's, and thrice in gradients.
    """
    real = inputs.get("attention_mask", torch.ones_like(inputs["input_ids"])).bool()
    inputs = inputs if mask is None else inputs | {"attention_mask": mask}

    def run():
        out = model(**inputs)[0][real]
        parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        return out.detach(), *torch.autograd.grad(out, parameters, fixed_dout(out), materialize_grads=True)

    ours, eager = both_ways(model, run)
    model.double()
    exact = run()
    model.float()
    assert _largest_error(ours[:1], exact[:1]) <= 2 * _largest_error(eager[:1], exact[:1])
    assert _largest_error(ours[1:], exact[1:]) <= 3 * _largest_error(eager[1:], exact[1:])


def _largest_error(results, exact):
    """Relative to each tensor's norm. Some, such as the gradient of the keys' bias, are only noise."""
    norms = torch.stack([tensor.norm() for tensor in exact])
    errors = torch.stack([(a - b).norm() for a, b in zip(results, exact, strict=True)])
    return float((errors / norms.clamp(min=norms.median())).max())
