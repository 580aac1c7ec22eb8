"""Requests as a serving engine meets them, with a record of their keys that no cache has touched."""

import math
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from accuracy import assert_accurate

# Each request's new tokens: prompts, a prompt beside decodes, chunks in a new order, and decodes.
STEPS = [{0: 21, 1: 5}, {0: 1, 1: 1, 2: 18}, {1: 1, 2: 20, 0: 3}, {0: 1, 1: 1, 2: 1}, {2: 1, 0: 1}]
REQUESTS, CONTEXT = 3, 64
E4M3 = torch.float8_e4m3fn


class Traffic:
    """Page 0 is never a request's, as in both engines. With `latent`, v is k's first columns."""

    def __init__(self, device, page_size, heads=4, kv_heads=2, dim=64, dim_v=None, latent=False):
        self.device, self.page_size, self.latent = device, page_size, latent
        self.shapes = (heads, dim), (kv_heads, dim), (kv_heads, dim_v or dim)
        self.pages = 1 + REQUESTS * CONTEXT // page_size
        self.table = (1 + torch.randperm(self.pages - 1)).view(REQUESTS, -1).to(device, torch.int32)
        self.slots = (self.table[..., None] * page_size + torch.arange(page_size, device=device)).flatten(1)
        self.history = [[] for _ in range(REQUESTS)]

    def projections(self, tokens, fill=math.nan):
        """q, k and v as views of one tensor, as a fused projection leaves them."""
        sizes = [heads * dim for heads, dim in self.shapes]
        fused = torch.full((tokens, sum(sizes)), fill, dtype=torch.bfloat16, device=self.device)
        q, k, v = (
            part.unflatten(1, shape) for part, shape in zip(fused.split(sizes, 1), self.shapes, strict=True)
        )
        return q, k, k[..., : v.shape[2]] if self.latent else v

    def step(self, counts):
        q, k, v = (tensor.normal_() for tensor in self.projections(sum(counts.values())))
        sizes, slots = list(counts.values()), []
        for request, new_k, new_v in zip(counts, k.split(sizes), v.split(sizes), strict=True):
            history = self.history[request]
            slots.append(self.slots[request, len(history) : len(history) + len(new_k)])
            history.extend(zip(new_k, new_v, strict=True))
        requests, new, lengths = (
            torch.tensor(values, dtype=torch.int32, device=self.device)
            for values in (list(counts), sizes, [len(self.history[request]) for request in counts])
        )
        starts, slots = F.pad(new.cumsum(0), (1, 0)).int(), torch.cat(slots).long()
        return SimpleNamespace(
            q=q, k=k, v=v, requests=requests, new=new, lengths=lengths, starts=starts, slots=slots
        )

    def check(self, step, out, scales=None, **options):
        """With `scales`, the cache holds 8 bits."""
        tokens = [token for request in step.requests.tolist() for token in self.history[request]]
        k, v = (torch.stack(part) for part in zip(*tokens, strict=True))
        if scales is not None:
            k, v = (_rounded(x, scale.reshape(-1, 1)) for x, scale in zip((k, v), scales, strict=True))
        call = {"q": step.q, "k": k, "v": v, "layout": "thd", "causal": True, "cu_seqlens_q": step.starts}
        call["cu_seqlens_kv"] = F.pad(step.lengths.cumsum(0), (1, 0))
        assert_accurate({"out": out[: len(step.q)].reshape(*step.q.shape[:2], -1)}, call | options)


def _rounded(x, scale):
    return (x.float() / scale).to(E4M3).float() * scale


def random_trees(count, size):
    """Each draft sees itself and its ancestors."""
    trees = torch.eye(size, dtype=torch.bool).repeat(count, 1, 1)
    for tree in trees:
        for draft in range(1, size):
            tree[draft] |= tree[torch.randint(draft, ())]
    return trees


def tree_masks(trees, lengths):
    """As SGLang lays them out, and as the oracle takes them. The lengths count the drafts."""
    masks = [
        F.pad(tree, (n - len(tree), 0), value=True) for tree, n in zip(trees, lengths.tolist(), strict=True)
    ]
    padded = [F.pad(mask, (0, int(lengths.max()) - mask.shape[1])) for mask in masks]
    return torch.cat([mask.flatten() for mask in masks]).to(lengths.device), torch.stack(padded)[:, None]
