"""All-reduce, reduce-scatter and all-gather through torch.distributed, beside Gloo."""

import functools
import statistics

import torch
import torch.distributed as dist

from ranks import on_two_cores, race, record, summary


def sweep(rank: int) -> None:
    groups = {"Shardwise": dist.new_group(backend="shardwise"), "Gloo": dist.group.WORLD}
    torch.manual_seed(rank)
    speedups = []
    for kind in (dist.all_reduce, dist.reduce_scatter_single, dist.all_gather_single):
        for count in (2 << power for power in range(0, 25, 2)):
            send = torch.randn(count // 2 if kind is dist.all_gather_single else count)
            calls, results = {}, []
            for name, group in groups.items():
                if kind is dist.all_reduce:
                    results.append(send.clone())
                    calls[name] = functools.partial(kind, results[-1], group=group)
                else:
                    results.append(torch.empty(count // 2 if len(send) == count else count))
                    calls[name] = functools.partial(kind, results[-1], send, group=group)
                calls[name]()
            assert torch.equal(*results), f"{kind.__name__} of {count} differs from Gloo's"
            times = race(calls, max(1, min(30, (1 << 21) // count)))
            speedups.append(
                statistics.median(times["Gloo"]) / statistics.median(times["Shardwise"])
            )
            if rank == 0:
                record("torch", times, collective=kind.__name__, bytes=4 * count)
                cells = (f"{name} {summary(each, 1e-6):36}" for name, each in times.items())
                print(f"{kind.__name__:22}{4 * count:10} B", *cells, f"us {speedups[-1]:6.1f}x")
    if rank == 0:
        mean = statistics.geometric_mean(speedups)
        print(f"{mean:.1f}x Gloo by geometric mean, {min(speedups):.1f}x at worst")


on_two_cores(sweep)
