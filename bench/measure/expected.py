"""Checks one key-value head of one sequence against plain float32 attention: a wrong result gets no time."""

import torch

from bench.measure.workloads import Inputs, Workload


class Expected:
    """The right output and q, k, v gradients for the last head group of one sequence."""

    def __init__(self, w: Workload, x: Inputs) -> None:
        self.entry, self.rows, self.dropout = w.batch // 2, slice(None), w.dropout
        if x.documents:
            longest = x.documents.index(max(x.documents))
            start = sum(x.documents[:longest])
            self.rows = slice(start, start + x.documents[longest])
        self.group = w.heads // w.kv_heads
        q, k, v, dout = self._parts([x.q, x.k, x.v, x.dout], [self.group, 1, 1, self.group])
        leaves = [t.requires_grad_(w.backward) for t in (q, k, v)]
        outs = []
        for member in range(self.group):
            head = w.heads - self.group + member
            out = _one_head(w, x, head, q[:, member], k[:, 0], v[:, 0])
            if w.backward:
                out.backward(dout[:, member])
            outs.append(out.detach())
        self.values = [torch.stack(outs, 1), *(t.grad for t in leaves if t.grad is not None)]

    def _parts(self, tensors: list[torch.Tensor], heads: list[int]) -> list[torch.Tensor]:
        last_heads = zip(tensors, heads, strict=False)
        return [t.detach()[self.entry, self.rows, -n:].float().clone() for t, n in last_heads]

    def check(self, results: list[torch.Tensor]) -> None:
        """Raises unless out, dq, dk and dv are right."""
        got = self._parts(results, [self.group, self.group, 1, 1])
        errors = [(a - b).norm() / b.norm() for a, b in zip(got, self.values, strict=True)]
        low, high = 0.0, 1e-4 if results[0].dtype == torch.float32 else 1e-2
        if self.dropout:  # masks differ between contenders, so check the size of the noise
            noise = (self.dropout / (1 - self.dropout)) ** 0.5
            low, high = noise / 2, noise * 2
        for name, error in zip(("out", "dq", "dk", "dv"), errors, strict=False):
            if not low <= error <= high:
                raise ValueError(f"wrong result: relative error {error:.1e} in {name}")


def _one_head(
    w: Workload, x: Inputs, head: int, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor
) -> torch.Tensor:
    scores = q @ k.T / w.dim**0.5
    keys = torch.arange(len(k), device=q.device, dtype=torch.int32)
    distance = keys[len(k) - len(q) :, None] - keys
    if w.softcap:
        scores = w.softcap * torch.tanh(scores / w.softcap)
    if x.bias is not None:
        scores = scores + x.bias.detach().expand(w.batch, w.heads, -1, -1)[w.batch // 2, head]
    if x.slopes is not None:
        scores = scores - x.slopes[head] * distance.abs()
    if x.mask is not None:
        scores = scores.masked_fill(~x.mask[w.batch // 2, 0], -torch.inf)
    if w.causal:
        hidden = (distance < 0) | (distance >= (w.window or len(k)))
        scores = scores.masked_fill(hidden, -torch.inf)
    total = scores.logsumexp(-1, keepdim=True)
    if x.sinks is not None:
        total = torch.logaddexp(total, x.sinks.detach()[head])
    return torch.exp(scores - total) @ v


def require_close(result: torch.Tensor, expected: torch.Tensor, relative_error: float) -> None:
    if not (error := (result.float() - expected.float()).norm() / expected.float().norm()) < relative_error:
        raise ValueError(f"the result is wrong: its relative error is {error:.1e}")
