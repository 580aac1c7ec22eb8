"""The stored measurements: one JSON file for each device, with one record for each case."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

ROOT = Path(__file__).parents[1]
STORED = ROOT / "bench/results"
Record = dict[str, Any]

PEER_NAMES = {
    "cudnn": "cuDNN",
    "cudnn-api": "cuDNN's own API",
    "flash2": "FlashAttention-2",
    "flash3": "FlashAttention-3",
    "efficient": "memory-efficient",
    "flex": "FlexAttention",
    "hopper": "`hopper`",
    "torch": "PyTorch",
}


@dataclass(frozen=True)
class Peer:
    name: str
    seconds: float
    recorded: bool = False

    def __str__(self) -> str:
        return PEER_NAMES[self.name] + " (recorded)" * self.recorded


@dataclass(frozen=True)
class Race:
    """One pass of one workload. Its work is in floating-point operations, or for decode in bytes."""

    workload: str
    phase: str
    work: float
    seconds: float
    peers: tuple[Peer, ...]

    @property
    def fastest_peer(self) -> Peer:
        return min(self.peers, key=lambda peer: peer.seconds)

    @property
    def ratio(self) -> float:
        """Above 1, Regard is ahead."""
        return self.fastest_peer.seconds / self.seconds


@dataclass
class Results:
    hardware: str = ""
    software: str = ""
    cases: dict[str, Record] = field(default_factory=dict)

    @classmethod
    def load(cls, path: Path) -> Self:
        return cls(**json.loads(path.read_text())) if path.exists() else cls()

    def save(self, path: Path) -> None:
        """One case a line, so that a new run reads well as a diff."""
        cases = ",\n".join(f"  {json.dumps(name)}: {json.dumps(case)}" for name, case in self.cases.items())
        machine = f'"hardware": {json.dumps(self.hardware)}, "software": {json.dumps(self.software)}'
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f'{{{machine}, "cases": {{\n{cases}\n}}}}\n')

    def group(self, name: str) -> dict[str, Record]:
        """The cases `name/...` that succeeded."""
        cases = self.cases.items()
        return {key: case for key, case in cases if key.startswith(f"{name}/") and "failed" not in case}

    def compares_with_record(self) -> bool:
        """An H200 computes as the H100 of the record does."""
        return self.hardware in (RECORDED.hardware, "NVIDIA H200")

    def races(self, workload: str) -> list[Race]:
        """The passes in which some peer has a time."""
        recorded = RECORDED.cases.get(workload, {}) if self.compares_with_record() else {}
        races = []
        for phase, timed in self.cases[workload].get("passes", {}).items():
            seconds = timed["seconds"]
            peers = [Peer(name, time) for name, time in seconds.items() if name != "regard"]
            peers += [Peer(name, time, recorded=True) for name, time in recorded.get(phase, {}).items()]
            if peers:
                races.append(Race(workload, phase, timed["work"], seconds["regard"], tuple(peers)))
        return races

    def group_races(self, *groups: str, phase: str) -> list[Race]:
        workloads = (workload for group in groups for workload in self.group(group))
        return [race for workload in workloads for race in self.races(workload) if race.phase == phase]


RECORDED = Results.load(STORED / "recorded-peers.json")
