"""Trains with the two derivatives that fused attention usually lacks, on Regard and on unfused attention.

A MeanFlow step needs the model's forward-mode derivative, and a gradient penalty its second derivative.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from regard.torch import attention

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
BATCH, TOKENS, HEADS, DIM = 8, 64, 4, 16


def unfused(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    weights = (torch.einsum("bihd,bjhd->bhij", q, k) * DIM**-0.5).softmax(-1)
    return torch.einsum("bhij,bjhd->bihd", weights, v)


ATTENTIONS: dict[str, Attend] = {"regard": attention, "unfused": unfused}


class Velocity(nn.Module):
    """The mean velocity of a set of points in the plane, between the times r and t."""

    def __init__(self, attend: Attend) -> None:
        super().__init__()
        self.attend = attend
        self.embed = nn.Sequential(nn.Linear(4, HEADS * DIM), nn.SiLU())
        self.qkv = nn.Linear(HEADS * DIM, 3 * HEADS * DIM)
        self.head = nn.Linear(HEADS * DIM, 2)

    def forward(self, points: Tensor, r: Tensor, t: Tensor) -> Tensor:
        x = self.embed(torch.cat([points, torch.cat([r, t], -1).expand_as(points)], -1))
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, DIM)).unbind(2)
        velocity: Tensor = self.head(x + self.attend(q, k, v).flatten(2))
        return velocity


def losses(model: Velocity, device: str) -> tuple[Tensor, Tensor]:
    """The MeanFlow loss for turning noise into a circle, and a penalty on the model's input gradient."""
    angles = torch.rand(BATCH, TOKENS, device=device) * 2 * torch.pi
    circle = torch.stack([angles.cos(), angles.sin()], -1)
    r, t = torch.rand(2, BATCH, 1, 1, device=device).sort(0).values
    velocity = torch.randn_like(circle) - circle
    points = circle + t * velocity

    along_flow = velocity, torch.zeros_like(r), torch.ones_like(t)
    mean, change, *_ = torch.func.jvp(model, (points, r, t), along_flow)
    flow = (mean - (velocity - (t - r) * change).detach()).square().mean()
    (slope,) = torch.autograd.grad(model(points.requires_grad_(), r, t).sum(), points, create_graph=True)
    return flow, slope.square().mean()


def train(attend: Attend, steps: int, device: str) -> list[list[float]]:
    torch.manual_seed(0)
    model = Velocity(attend).to(device)
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    history = []
    for _ in range(steps):
        flow, penalty = losses(model, device)
        optimizer.zero_grad()
        torch.autograd.backward(flow + 0.1 * penalty)
        optimizer.step()
        history.append([flow.item(), penalty.item()])
    return history


if __name__ == "__main__":
    for name, attend in ATTENTIONS.items():
        history = train(attend, 100, "cuda" if torch.cuda.is_available() else "cpu")
        for step in (0, 9, 99):
            print(f"{name:8} step {step + 1:3}: flow {history[step][0]:.5f}, penalty {history[step][1]:.5f}")
