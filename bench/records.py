"""The arithmetic on what record.hpp writes."""

import statistics
from collections.abc import Iterable
from typing import Any

Record = dict[str, Any]
middle = statistics.median

# Each rival of the PyTorch step, with its label and the stage of ours that it is compared with.
STEP_PEERS = {
    "stage2": ("Shardwise, stage 2", None),
    "ddp": ("DDP", "stage2"),
    "ddp_zero": ("DDP with ZeroRedundancyOptimizer", "stage2"),
    "fairscale": ("FairScale OSS with ShardedDDP", "stage2"),
    "deepspeed2": ("DeepSpeed, stage 2", "stage2"),
    "stage3": ("Shardwise, stage 3", None),
    "fsdp2": ("FSDP2", "stage3"),
    "deepspeed3": ("DeepSpeed, stage 3", "stage3"),
    "alone": ("Forward and backward alone", None),
}


def quartiles(values: list[float]) -> tuple[float, float]:
    low, _, high = statistics.quantiles(values, n=4, method="inclusive")
    return low, high


def ratios(record: Record, peer: str | None = None, ours: str = "Shardwise") -> list[float]:
    """Turn by turn, since the machine's speed drifts. The peer is by default the last rival."""
    seconds = record["seconds"]
    return [b / a for a, b in zip(seconds[ours], seconds[peer or list(seconds)[-1]], strict=True)]


def speedup(record: Record, peer: str | None = None, ours: str = "Shardwise") -> float:
    return middle(ratios(record, peer, ours))


def grouped(records: Iterable[Record], *keys: str) -> dict[tuple[Any, ...], list[Record]]:
    groups: dict[tuple[Any, ...], list[Record]] = {}
    for record in records:
        groups.setdefault(tuple(record[key] for key in keys), []).append(record)
    return groups


def beside_fastest_mpi(records: list[Record]) -> list[Record]:
    """Each MPI has a run of its own. Of each case this keeps the one that we beat by least."""
    cases = grouped(records, "ranks", "memory", "collective", "bytes", "in_place")
    return [min(each, key=speedup) for each in cases.values()]


def with_peaks(records: list[Record]) -> list[Record]:
    """Gives each workload's times the first peaks that were measured for it, if any."""
    peaks = grouped((each for each in records if each["bench"] == "peak"), "workload")
    return [
        {**each, "mebibytes": peaks.get((each["workload"],), [{}])[0].get("mebibytes", {})}
        if each["bench"] == "step"
        else each
        for each in records
    ]
