"""Caches plans, and the tensors in them, safely across threads, CUDA streams and CUDA graphs."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from threading import Lock
from typing import Any, TypeVar

import torch

from regard.flex_attention._private import plain_tensors

Plan = TypeVar("Plan")

_ALWAYS_KEPT = 4
# Plans that a CUDA graph has captured are never freed: it holds their addresses, and nothing reports its end.
_CAPTURED: dict[int, Any] = {}


@dataclass
class _Entry:
    plan: Any
    weight: float
    streams: list[Any]
    """The stream that made the plan's tensors, and then the streams that have waited for that one."""


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


class PlanCache:
    """A least-recently-used cache. It holds plans up to a total weight of 1, and always the last few."""

    def __init__(self) -> None:
        self._entries: dict[Hashable, _Entry] = {}
        self._lock = Lock()

    def get(self, key: Hashable, device: torch.device, make: Callable[[], Plan], weight: float = 1) -> Plan:
        stream = torch.accelerator.current_stream(device.index) if device.type == "cuda" else None
        with self._lock:
            entry = self._entries.pop(key, None)
            if entry is not None:
                self._entries[key] = entry
        if is_capturing(device):
            if entry is None:
                raise RuntimeError(
                    "make this call of flex_attention once before capturing it in a CUDA graph"
                )
            _CAPTURED[id(entry)] = entry
        elif entry is None:
            with plain_tensors():
                entry = _Entry(make(), weight, [stream])
            self._add(key, entry)
        elif stream is not None and stream not in entry.streams:
            stream.wait_stream(entry.streams[0])
            entry.streams.append(stream)
        plan: Plan = entry.plan
        return plan

    def _add(self, key: Hashable, entry: _Entry) -> None:
        with self._lock:
            self._entries[key] = entry
            weight = sum(each.weight for each in self._entries.values())
            while weight > 1 and len(self._entries) > _ALWAYS_KEPT:
                weight -= self._entries.pop(next(iter(self._entries))).weight
