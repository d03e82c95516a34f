"""The two plots of docs/performance.md. Bands and whiskers are quartiles."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from records import STEP_PEERS, Record, beside_fastest_mpi, grouped, middle, quartiles, ratios

COLORS = {"ordinary": "tab:blue", "shared": "tab:orange"}
BUFFERS = {"ordinary": "ordinary buffers", "shared": "sw_comm_alloc"}


def collectives(records: list[Record]) -> Figure:
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    pairs = beside_fastest_mpi([record for record in records if record["ranks"] == 2])
    panels = figure.subplots(1, 3, sharey=True)
    for axes, ((name,), of_kind) in zip(panels, grouped(pairs, "collective").items(), strict=False):
        for (memory, in_place), line in grouped(of_kind, "memory", "in_place").items():
            sizes, turns = [record["bytes"] for record in line], list(map(ratios, line))
            label = BUFFERS[memory] + ", in place" * in_place
            style = {"color": COLORS[memory], "linestyle": "--" if in_place else "-"}
            axes.plot(sizes, list(map(middle, turns)), label=label, **style)
            low, high = zip(*map(quartiles, turns), strict=True)
            axes.fill_between(sizes, low, high, color=COLORS[memory], alpha=0.15, linewidth=0)
        axes.axhline(1, color="gray", linewidth=1)
        axes.set(title=name.replace("_", "-"), xscale="log", yscale="log")
        axes.set_xticks(
            [8, 2**10, 2**15, 2**20, 2**27], ["8 B", "1 KiB", "32 KiB", "1 MiB", "128 MiB"]
        )
        axes.set_yticks([1, 2, 4, 8, 16], ["1x", "2x", "4x", "8x", "16x"])
        axes.minorticks_off()
    panels[0].set_ylabel("speed-up over the fastest MPI")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    return figure


def step(records: list[Record]) -> Figure:
    """Of the first workload."""
    record = records[0]
    figure = Figure(figsize=(10, 2.8), layout="constrained")
    time, memory = figure.subplots(1, 2, sharey=True)
    for name in record["seconds"]:
        label, ours = STEP_PEERS[name]
        color = "tab:blue" if "Shardwise" in label else "tab:gray" if ours else "lightgray"
        turns = [1e3 * seconds for seconds in record["seconds"][name]]
        whiskers = [[abs(quartile - middle(turns))] for quartile in quartiles(turns)]
        time.barh(label, middle(turns), xerr=whiskers, color=color)
        memory.barh(label, record["mebibytes"][name], color=color)
    time.invert_yaxis()
    time.set_xlabel("milliseconds for a step")
    memory.set_xlabel("MiB on a rank")
    return figure


def save(figure: Figure, path: Path) -> None:
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "shardwise"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
