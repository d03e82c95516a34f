"""All-reduce, reduce-scatter and all-gather through torch.distributed, beside Gloo."""

import functools
import statistics

import torch
import torch.distributed as dist

from ranks import race, record, summary


def race_collectives(bench: str, sizes: list[int], turns: int = 7) -> None:
    """`sizes` are the bytes of the larger buffer. The default group must be Gloo's."""
    groups = {"Shardwise": dist.new_group(backend="shardwise"), "Gloo": dist.group.WORLD}
    rank, ranks = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(rank)
    speedups = []
    for kind in (dist.all_reduce, dist.reduce_scatter_single, dist.all_gather_single):
        for count in (size // 4 for size in sizes):
            if kind is not dist.all_reduce and count < ranks:
                continue
            # Whole numbers have the same sum in any order.
            send = torch.randint(
                1000, [count // ranks if kind is dist.all_gather_single else count]
            )
            send, calls, results = send.float(), {}, []
            for name, group in groups.items():
                if kind is dist.all_reduce:
                    results.append(send.clone())
                    calls[name] = functools.partial(kind, results[-1], group=group)
                else:
                    results.append(torch.empty(count // ranks if len(send) == count else count))
                    calls[name] = functools.partial(kind, results[-1], send, group=group)
                calls[name]()
            assert torch.equal(*results), f"{kind.__name__} of {count} differs from Gloo's"
            times = race(calls, max(1, min(30, (1 << 21) // count)), turns)
            speedups.append(
                statistics.median(times["Gloo"]) / statistics.median(times["Shardwise"])
            )
            if rank == 0:
                collective = kind.__name__.removesuffix("_single")
                record(bench, times, ranks=ranks, collective=collective, bytes=4 * count)
                cells = (f"{name} {summary(each, 1e-6):36}" for name, each in times.items())
                print(f"{collective:16}{4 * count:10} B", *cells, f"us {speedups[-1]:6.1f}x")
    if rank == 0:
        mean = statistics.geometric_mean(speedups)
        print(f"{mean:.1f}x Gloo by geometric mean, {min(speedups):.1f}x at worst")
