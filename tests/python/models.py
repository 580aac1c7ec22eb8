"""Comparing a transformers model on Regard with the same model on its eager attention."""

import torch
from support import fixed_dout

import regard.transformers

regard.transformers.register()

# Both sides are float32 models of many layers, whose sums differ in order throughout.
_RELATIVE_ERROR = 1e-4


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
    """In the outputs at real tokens and in all gradients. `mask` is one that does not pad those outputs."""
    real = inputs.get("attention_mask", torch.ones_like(inputs["input_ids"])).bool()
    inputs = inputs if mask is None else inputs | {"attention_mask": mask}
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]

    def run():
        out = model(**inputs)[0][real]
        return out.detach(), *torch.autograd.grad(out, parameters, fixed_dout(out), materialize_grads=True)

    (out, *gradients), (eager_out, *eager_gradients) = both_ways(model, run)
    assert (out - eager_out).norm() <= _RELATIVE_ERROR * eager_out.norm()
    # Some gradients, such as that of the keys' bias, are 0 but for rounding, so each has a floor.
    floor = torch.stack([gradient.norm() for gradient in eager_gradients]).median()
    for gradient, eager in zip(gradients, eager_gradients, strict=True):
        assert (gradient - eager).norm() <= _RELATIVE_ERROR * max(eager.norm(), floor)
