"""report.py RESULTS_DIR SHARDWISE

Turns the benchmarks' records into results.json, tables.md and two plots, in the same folder.
"""

import json
import os
import re
import subprocess
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from statistics import geometric_mean

import plots
from records import (
    STEP_PEERS,
    Record,
    beside_fastest_mpi,
    grouped,
    middle,
    quartiles,
    speedup,
    with_peaks,
)


def table(title: str, head: Iterable[object], rows: Iterable[Iterable[object]]) -> str:
    lines = [list(map(str, row)) for row in (head, *rows)]
    lines.insert(1, ["---"] * len(lines[0]))
    return f"## {title}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines)


def timing(seconds: list[float]) -> str:
    low, high = quartiles(seconds)
    return f"{1e3 * middle(seconds):,.0f} ({1e3 * low:,.0f} to {1e3 * high:,.0f})"


def sweep(records: list[Record]) -> str:
    speedups = list(map(speedup, records))
    return f"{geometric_mean(speedups):.1f}, {min(speedups):.2f}"


def collectives(records: list[Record]) -> str:
    rows = [
        (*case, *map(sweep, grouped(each, "collective").values()), sweep(each))
        for case, each in grouped(beside_fastest_mpi(records), "ranks", "memory").items()
    ]
    head = "Ranks", "Buffers", "All-reduce", "Reduce-scatter", "All-gather", "All three"
    by_peer: dict[str, list[Record]] = {}
    for record in records:
        if record["memory"] == "ordinary" and record["ranks"] == 2:
            by_peer.setdefault(" ".join(list(record["seconds"])[-1].split()), []).append(record)
    each_peer = [
        (peer, *map(sweep, grouped(each, "collective").values()), sweep(each))
        for peer, each in by_peer.items()
    ]
    fastest = table("Speed-up over the fastest MPI: geometric mean, worst size", head, rows)
    over_each = table("Over each: 2 ranks, ordinary buffers", ("Peer", *head[2:]), each_peer)
    return f"{fastest}\n{over_each}"


def torch(records: list[Record]) -> str:
    row = *map(sweep, grouped(records, "collective").values()), sweep(records)
    head = "All-reduce", "Reduce-scatter", "All-gather", "All three"
    return table("Speed-up over Gloo: geometric mean, worst size", head, [row])


def machines(records: list[Record]) -> str:
    links = grouped(records, "link")
    return "\n".join([beside_peer(links["unlimited",], "Open MPI"), shaped_link(links["1gbit",])])


def machines_torch(records: list[Record]) -> str:
    return beside_peer(records, "Gloo, through PyTorch")


def beside_peer(records: list[Record], peer: str) -> str:
    rows = [
        (ranks // 2, *map(sweep, grouped(each, "collective").values()), sweep(each))
        for (ranks,), each in grouped(records, "ranks").items()
    ]
    head = "Ranks on each", "All-reduce", "Reduce-scatter", "All-gather", "All three"
    return table(f"Two machines, speed-up over {peer}: geometric mean, worst size", head, rows)


def shaped_link(records: list[Record]) -> str:
    def share_of_rate(record: Record, seconds: list[float]) -> str:
        """Counts only the bytes that must cross: half the buffer each way, or all of it."""
        least = record["bytes"] / (1 if record["collective"] == "all_reduce" else 2)
        return f"{least / middle(seconds) / 125e6:.0%}"

    rows = [
        (
            *(r["ranks"] // 2, r["collective"], r["dtype"], r["bytes"] >> 20),
            " / ".join(f"{count / 2**20:.2f}" for count in r["link_bytes"]),
            " / ".join(share_of_rate(r, seconds) for seconds in r["seconds"].values()),
        )
        for r in records
    ]
    head = "Ranks on each", "Collective", "Type", "MiB", "MiB on the link", "Share of its rate"
    return table("Two machines at 1 Gbit/s: Shardwise / Open MPI", head, rows)


def machines_step(records: list[Record]) -> str:
    rows = [
        (r["ranks"] // 2, *map(timing, r["seconds"].values()), f"{speedup(r):.2f}x")
        for r in records
    ]
    head = "Ranks on each", "Stage 2, ms", "DDP on Gloo, ms", "Speed-up"
    return table("A step on two machines at 1 Gbit/s", head, rows)


def kernels(records: list[Record]) -> str:
    def cells(each: list[Record]) -> Iterator[str]:
        for of_type in grouped(each, "dtype").values():
            yield " / ".join(f"{100 * speedup(record):.0f}" for record in of_type)

    rows = [(f"`{name}`", *cells(each)) for (name,), each in grouped(records, "kernel").items()]
    head = "Kernel", *(dtype for (dtype,) in grouped(records, "dtype"))
    return table("Percent of a copy's speed, on one thread / on all", head, rows)


def engine(records: list[Record]) -> str:
    rows = [
        (
            r["dtype"],
            r["bytes_per_element"],
            *map(timing, r["seconds"].values()),
            f"{speedup(r):.0%}",
        )
        for r in records
    ]
    return table("Reduce and update", ("Type", "Bytes", "ms", "The copy's ms", "Speed"), rows)


def small_state(records: list[Record]) -> str:
    rows = [
        (r["dtype"], r["threads"], *map(timing, r["seconds"].values()), f"{speedup(r):.2f}x")
        for r in records
    ]
    head = "Weights", "Threads", "8-bit state, ms", "fp32 state, ms", "Speed-up"
    return table("The update with 8-bit state", head, rows)


def compress(records: list[Record]) -> str:
    rows = [
        (
            *(name, timing(seconds), f"{speedup(r, 'exact', name):.2f}x"),
            f"{r['link_bytes'][name] / r['link_bytes']['exact']:.3f}",
        )
        for r in records
        for name, seconds in r["seconds"].items()
    ]
    head = "Traffic", "ms", "Speed-up", "Share of the bytes"
    return table("A step on two machines at 100 Mbit/s", head, rows)


def finetune(records: list[Record]) -> str:
    def row(record: Record) -> tuple[str, ...]:
        pairs = zip(record["gains"], record["exact_gains"], strict=True)
        lost = [1 - gain / exact for gain, exact in pairs]
        return record["run"], f"{sum(lost) / len(lost):.2%}", ", ".join(f"{x:.2%}" for x in lost)

    return table(
        "The share of a fine-tune's gain that is lost",
        ("Run", "Mean", "By seed"),
        map(row, records),
    )


def restart(records: list[Record]) -> str:
    rows = [(name, timing(seconds)) for r in records for name, seconds in r["seconds"].items()]
    return table("From the kill of a rank to training again", ("Job", "ms"), rows)


def snapshot(records: list[Record]) -> str:
    rows = [
        (
            *(r["machines"], r["workload"], r["stage"]),
            *(timing(r["seconds"][name]) for name in ("without", "with", "snapshot")),
            f"{speedup(r, 'with', 'without') - 1:.1%}",
        )
        for r in records
    ]
    head = "Machines", "Model", "Stage", "Step, ms", "With a snapshot", "Snapshot alone", "It adds"
    return table("A snapshot at every step", head, rows)


def update(records: list[Record]) -> str:
    def cell(record: Record, name: str) -> str:
        ratio = "" if name == "Shardwise" else f": {speedup(record, name):.1f}x"
        return timing(record["seconds"][name]) + ratio

    rows = [(name, *(cell(record, name) for record in records)) for name in records[0]["seconds"]]
    return table("The update", ("Form", *(f"ms, threads: {r['threads']}" for r in records)), rows)


def step(records: list[Record]) -> str:
    def rows(record: Record) -> Iterator[list[str]]:
        for name, seconds in record["seconds"].items():
            label, ours = STEP_PEERS[name]
            has_floor = name.startswith("stage") and "alone" in record["seconds"]
            yield [
                label,
                timing(seconds),
                f"{speedup(record, name, ours):.2f}" if ours else "",
                f"{speedup(record, name, 'alone'):.2f}" if has_floor else "",
                f"{record['mebibytes'][name]:,.0f}" if record["mebibytes"] else "",
            ]

    head = "Step", "ms", "Ours is faster by", "Over forward and backward", "MiB"
    return "\n".join(table(f"The PyTorch step: {r['workload']}", head, rows(r)) for r in records)


def peak(records: list[Record]) -> str:
    rows = [
        (
            *(r["workload"], r["ranks"], "Eager" if r["is_eager"] else "Ordinary"),
            *(f"{r['mebibytes'][name]:,.0f}" for name in ("stage3", "fsdp2")),
            f"{r['mebibytes']['stage3'] / r['mebibytes']['fsdp2']:.2f}",
        )
        for r in records
    ]
    head = "Workload", "Ranks", "malloc", "Stage 3, MiB", "FSDP2, MiB", "Ratio"
    return table("The peak of stage 3 beside FSDP2's", head, rows)


def plans(shardwise: str) -> str:
    def cells(ranks: int) -> Iterator[str]:
        command = [shardwise, "plan", "-n", str(ranks), "--params", "70B", "--units", "80"]
        text = subprocess.run(command, check=True, capture_output=True, text=True).stdout
        for line in text.splitlines():
            if re.match(r"(ddp|zero\d) +\d", line):
                *_, total, _, _, sent = re.findall(r"[\d.]+ \w*B", line)
                yield f"{total} / {sent}"

    rows = [(f"{ranks:,}", *cells(ranks)) for ranks in (8, 64, 512, 4096)]
    head = "GPUs", *(f"Stage {stage}" for stage in range(4))
    return table("Calculated for 70B parameters: memory / sent in a step", head, rows)


def main(folder: Path, shardwise: str) -> None:
    files = sorted(folder.glob("*.jsonl"))
    records = [json.loads(line) for file in files for line in file.read_text().splitlines()]
    name = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    machine = f"{len(os.sched_getaffinity(0))} cores of {name[1] if name else os.uname().machine}"
    (folder / "results.json").write_text(json.dumps({"machine": machine, "records": records}))

    benches = {bench: each for (bench,), each in grouped(with_peaks(records), "bench").items()}
    makers = (
        collectives,
        torch,
        machines,
        machines_torch,
        machines_step,
        kernels,
        engine,
        update,
        small_state,
        compress,
        finetune,
        restart,
        snapshot,
        step,
        peak,
    )
    tables = [make(benches[make.__name__]) for make in makers if make.__name__ in benches]
    heading = f"# On {machine}\n\nTimes are medians, with their quartiles in brackets.\n"
    text = "\n".join([heading, *tables, plans(shardwise)])
    (folder / "tables.md").write_text(text)
    for draw in plots.collectives, plots.step:
        if draw.__name__ in benches:
            plots.save(draw(benches[draw.__name__]), folder / f"{draw.__name__}.svg")
    print(f"\n{text}\nThese tables, the plots and every turn's time are in {folder}.")


main(Path(sys.argv[1]), sys.argv[2])
