"""The collectives through torch.distributed beside Gloo, on one machine."""

from sweep import race_collectives

from ranks import on_two_cores

on_two_cores(lambda _: race_collectives("torch", [8 << power for power in range(0, 25, 2)]))
