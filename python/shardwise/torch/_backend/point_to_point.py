"""The backend's sends and receives.

A communicator keeps its calls in order, and these must not hold each other up. So each sender,
receiver and tag has a lane of its own.
"""

from collections import Counter

import torch
from torch import Tensor

from ..._core import Communicator
from ...errors import ArgumentError
from .collectives import Collectives
from .pair_rendezvous import PairRendezvous
from .work_queue import Work, WorkQueue

# Other tags get a lane for each message, since a program may count them up without end.
_LASTING_TAGS = range(16)


class PointToPoint:
    def __init__(self, comm: Communicator, timeout: float) -> None:
        """Collective."""
        self._rank, self._size = comm.rank, comm.size
        self._matchmaker = PairRendezvous(comm, timeout)
        self._lanes: dict[tuple[int, int, str], WorkQueue] = {}
        self._passing: list[tuple[int, int, str]] = []
        self._counts: Counter[tuple[int, int, int]] = Counter()
        self._streams: dict[WorkQueue, torch.cuda.Stream] = {}

    def transfer(self, tensors: list[Tensor], source: int, to: int, tag: int) -> Work:
        if source == to or not 0 <= min(source, to) <= max(source, to) < self._size:
            raise ArgumentError(f"rank {source} cannot send to rank {to} of {self._size}")
        device = tensors[0].device
        tag = 0 if device.type == "cuda" else tag  # As with NCCL.
        name = f"{device.type}/{tag}"
        if tag not in _LASTING_TAGS:
            self._counts[source, to, tag] += 1
            name += f"/{self._counts[source, to, tag]}"
        lane = self._lane((source, to, name), device)

        stream = self._streams.get(lane)
        ready = torch.cuda.current_stream(device).record_event() if stream else None

        def call(collectives: Collectives) -> None:
            for tensor in tensors:
                collectives.send(tensor, 1) if source == self._rank else collectives.recv(tensor, 0)

        def on_own_stream(collectives: Collectives) -> None:
            assert stream is not None and ready is not None
            stream.wait_event(ready)
            with torch.cuda.stream(stream):
                call(collectives)
                stream.synchronize()
            collectives.comm.check()

        work = lane.run(on_own_stream if stream else call, tensors, in_background=True)
        work.source = source
        if tag not in _LASTING_TAGS:
            lane.retire()
            for key in [key for key in self._passing if self._lanes[key].is_idle]:
                self._passing.remove(key)
                del self._lanes[key]
            self._passing.append((source, to, name))
        return work

    def _lane(self, key: tuple[int, int, str], device: torch.device) -> WorkQueue:
        if key not in self._lanes:
            source, to, _ = key
            peer, rank = (source, 1) if self._rank == to else (to, 0)
            self._lanes[key] = lane = WorkQueue(
                lambda: self._matchmaker.connect(str(key), peer, rank, device),
                f"\nHere rank 0 is the sender, rank {source}, and rank 1 the receiver, rank {to}.",
            )
            if device.type == "cuda":  # A send lasts until it is received.
                self._streams[lane] = torch.cuda.Stream(device, priority=-1)
        return self._lanes[key]

    def close(self, *, gives_up_sends: bool) -> None:
        for (_, to, _), lane in self._lanes.items():
            if gives_up_sends or to == self._rank:
                lane.abort()
        for lane in self._lanes.values():
            lane.close()
        self._matchmaker.close()
