"""The accuracy rule of docs/accuracy.md, on the oracle."""

import math

import torch
from oracle import HUGE_BIAS, unfused

from regard.torch import attention

LEARNED = ("q", "k", "v", "bias", "sinks", "relative_bias", "score_floats")
_W = 2.0**-24  # float32's unit roundoff
_APPROXIMATION = 4 * _W  # of one approximate operation


def check_attention(*, learned=LEARNED, dout=None, lse_gradient=True, function=attention, **call):
    """Runs a call forward and backward, and holds out, lse and the gradients of `learned` to the rule."""
    leaves = {name: call[name].detach().requires_grad_() for name in learned if call.get(name) is not None}
    out, lse = function(**call | leaves, return_lse=True)
    results = {"out": out, "lse": lse}
    dout = torch.randn_like(out) if dout is None else dout
    dlse = torch.randn_like(lse) if lse_gradient else None
    if leaves:
        roots, seeds = ((out, lse), (dout, dlse)) if lse_gradient else (out, dout)
        gradients = torch.autograd.grad(roots, tuple(leaves.values()), seeds)
        results |= {f"d{name}": gradient for name, gradient in zip(leaves, gradients, strict=True)}
    return assert_accurate(results, call, dout, dlse)


def assert_accurate(results, call, dout=None, dlse=None):
    """`results` holds out, lse or gradients, such as dq. Gives each one's share of its bound."""
    call = {name: value.detach().cpu() if torch.is_tensor(value) else value for name, value in call.items()}
    if call["q"].dtype == torch.float8_e4m3fn:  # this is the rule for kernels that widen it
        call["q"] = call["q"].bfloat16()
    exact, baseline = (_Run(call, dtype, dout, dlse) for dtype in (torch.float64, call["q"].dtype))
    carried = _carried_errors(exact, call["q"].dtype)
    shares = {}
    for name, result in results.items():
        dtype = torch.float32 if name == "lse" else call["q" if name == "out" else name[1:]].dtype
        right = exact.results[name].detach()
        assert (result.dtype, result.shape) == (dtype, right.shape), name
        result, finite = result.detach().cpu().double(), right.isfinite()
        assert torch.equal(result[~finite], right[~finite]), f"{name} differs where it should be infinite"
        unfused_result = baseline.results[name].detach().to(dtype).double()
        bound = _bound(name, dtype, right[finite], unfused_result[finite], carried[name][finite])
        shares[name] = _largest((result - right)[finite].abs() / bound)
        assert shares[name] <= 1, f"{name} has {shares[name]:.3g} times the allowed error"
    return shares


def _largest(values):
    return float(values.max()) if values.numel() else 0.0


def _roundoff(dtype):
    return torch.finfo(dtype).eps / 2


def _underflow(dtype):
    return torch.finfo(dtype).tiny * (_roundoff(dtype) if dtype == torch.float16 else 1)


def _bound(name, dtype, exact, baseline, carried):
    # The error of lse is relative, so that one huge row does not excuse the others.
    relative, roundoff = (_APPROXIMATION * exact.abs(), 0) if name == "lse" else (0, _roundoff(dtype))
    unfused_error = max(_largest(((baseline - exact).abs() - relative).nan_to_num(0, 0)), 0)
    floor = _largest(roundoff * exact.abs() + carried) + _underflow(dtype)
    return (2 if name in ("out", "lse") else 3) * unfused_error + floor + relative


class _Run:
    """The oracle, forward and backward."""

    def __init__(self, call, dtype, dout, dlse):
        wide = torch.float64 if dtype == torch.float64 else torch.float32
        given = [name for name in LEARNED if call.get(name) is not None]
        self.leaves = {name: call[name].to(wide, copy=True).requires_grad_() for name in given}
        s = self.steps = unfused(**call | self.leaves, dtype=dtype)
        self.dout = torch.zeros_like(s.out) if dout is None else dout.cpu().to(wide)
        self.dlse = torch.zeros_like(s.lse) if dlse is None else dlse.cpu().to(wide)
        wanted = (*self.leaves.values(), s.x, s.products)
        *gradients, self.dx, self.dproducts = torch.autograd.grad(
            (s.out, s.lse), wanted, (self.dout, self.dlse), retain_graph=True
        )
        self.results = {"out": s.out, "lse": s.lse}
        self.results |= {f"d{name}": gradient for name, gradient in zip(given, gradients, strict=True)}

    def slope(self, name):
        """How steeply each score follows a step that it is a function of."""
        scores = self.steps.scores
        return torch.autograd.grad(
            scores, getattr(self.steps, name), torch.ones_like(scores), retain_graph=True
        )[0].abs()

    def summed(self, name, values):
        """Sums values in the spread form of an input into that input's own form."""
        step = getattr(self.steps, name)
        return torch.autograd.grad(step, self.leaves[name], values.expand_as(step), retain_graph=True)[0]


@torch.no_grad()
def _carried_errors(run, dtype):
    """What a correct fused kernel inherits from its own intermediates, for each element of each result.

    Errors that a row shares add up at their worst, and independent ones by their root sum of squares.
    """
    s, u, underflow = run.steps, _roundoff(dtype), _underflow(dtype)

    def norm(x):
        return x.norm(dim=-1, keepdim=True)

    def peak(x):
        return x.abs().amax(-1, keepdim=True)

    def squared_error(term, relative):
        return (term.abs() * relative + term.abs().clamp(max=underflow)) ** 2

    bias = s.bias.abs().masked_fill(s.bias.abs() >= HUGE_BIAS, 0) + s.relative_bias.abs()
    sizes = abs(s.scale) * norm(s.q) * norm(s.k).mT / 2 + 2 * s.scores.abs() + bias + s.penalty.abs()
    score = _W * ((s.weights * sizes).sum(-1, keepdim=True) + s.sink_weights * s.sinks.abs().nan_to_num(0, 0))
    common = _APPROXIMATION + _W * (s.weights != 0).sum(-1, keepdim=True).sqrt() / 4
    weight = common + score * (1 - s.weights)
    kept, lse = squared_error(s.kept, weight), 4 * (score + common)

    dout, dlse = s.queries.spread(run.dout), s.queries.spread_rows(run.dlse)
    delta = ((dout * s.spread_out).sum(-1, keepdim=True) - dlse).abs()
    delta_error = 2 * (u * norm(dout * s.spread_out) + underflow * norm(dout))
    delta_error += _APPROXIMATION * (norm(dout) * norm(s.kept * norm(s.v).mT) + dlse.abs())
    delta_error += _W * math.sqrt(dout.shape[-1]) * delta
    dx_shared = s.weights * delta_error
    ds_shared = abs(s.scale) * dx_shared * run.slope("products")
    ds = squared_error(s.scale * run.dproducts, weight)

    carried = {
        "out": s.queries.gather((kept @ peak(s.v) ** 2).sqrt().expand_as(dout)),
        "lse": s.queries.gather_rows(lse),
        "dq": run.summed("q", (ds_shared @ s.k).abs() + (ds @ peak(s.k) ** 2).sqrt()),
        "dk": run.summed("k", ds_shared.mT @ s.q.abs()) + run.summed("k", ds.mT @ peak(s.q) ** 2).sqrt(),
        "dv": run.summed("v", kept.mT @ peak(dout) ** 2).sqrt(),
    }
    for name in run.leaves.keys() & {"bias", "relative_bias", "score_floats"}:
        slope = run.slope(name) if name == "score_floats" else 1
        independent = squared_error(slope * run.dx, weight + 2 * u)
        carried[f"d{name}"] = run.summed(name, slope * dx_shared) + run.summed(name, independent).sqrt()
    if "sinks" in run.leaves:
        sink_error = lse + _W * math.sqrt(s.queries.real.numel())
        carried["dsinks"] = run.summed(
            "sinks", (s.sink_weights * (2 * delta_error + sink_error * delta)) ** 2
        ).sqrt()
    return carried
