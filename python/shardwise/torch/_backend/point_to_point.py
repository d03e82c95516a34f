"""The backend's sends and receives.

A communicator keeps its calls in order, and these must not hold each other up. So each sender,
receiver and tag has a communicator and a queue of its own.
"""

import functools
from collections import Counter

import torch
from torch import Tensor

from ..._core import Communicator
from ...errors import ArgumentError
from .collectives import Collectives
from .pair_rendezvous import PairRendezvous
from .work_queue import Work, WorkQueue

# The tags whose queues are kept. Any other gets a queue for each message, since a program may count
# its tags up without end.
_KEPT_TAGS = range(16)
# The sender, the receiver, and a name for the device type and the tag.
Key = tuple[int, int, str]


class PointToPoint:
    def __init__(self, comm: Communicator, timeout: float) -> None:
        """Collective."""
        self._rank, self._size = comm.rank, comm.size
        self._rendezvous = PairRendezvous(comm, timeout)
        self._queues: dict[Key, WorkQueue] = {}
        self._single_use: list[Key] = []
        self._counts: Counter[tuple[int, int, int]] = Counter()
        self._streams: dict[WorkQueue, torch.cuda.Stream] = {}

    def transfer(self, tensors: list[Tensor], source: int, to: int, tag: int) -> Work:
        """Starts this rank's side of a message from the rank `source` to the rank `to`."""
        if source == to or not 0 <= min(source, to) <= max(source, to) < self._size:
            raise ArgumentError(f"rank {source} cannot send to rank {to} of {self._size}")
        device = tensors[0].device
        tag = 0 if device.type == "cuda" else tag  # As with NCCL.
        name = f"{device.type}/{tag}"
        if tag not in _KEPT_TAGS:
            self._counts[source, to, tag] += 1
            name += f"/{self._counts[source, to, tag]}"
        queue = self._queue_for((source, to, name), device)

        stream = self._streams.get(queue)
        ready = torch.cuda.current_stream(device).record_event() if stream else None

        def call(collectives: Collectives) -> None:
            for tensor in tensors:
                if source == self._rank:
                    collectives.send(tensor, 1)
                else:
                    collectives.recv(tensor, 0)

        def on_own_stream(collectives: Collectives) -> None:
            assert stream is not None and ready is not None
            stream.wait_event(ready)
            with torch.cuda.stream(stream):
                call(collectives)
                stream.synchronize()
            collectives.comm.check()

        work = queue.run(on_own_stream if stream else call, tensors, in_background=True)
        work.source = source
        if tag not in _KEPT_TAGS:
            queue.close_when_done()
            for key in [key for key in self._single_use if self._queues[key].is_idle]:
                self._single_use.remove(key)
                del self._queues[key]
            self._single_use.append((source, to, name))
        return work

    def _queue_for(self, key: Key, device: torch.device) -> WorkQueue:
        if key not in self._queues:
            source, to, _ = key
            peer, rank = (source, 1) if self._rank == to else (to, 0)
            hint = f"Here rank 0 is the sender, rank {source}, and rank 1 the receiver, rank {to}."
            connect = functools.partial(self._rendezvous.connect, str(key), peer, rank, device)
            self._queues[key] = WorkQueue(connect, f"\n{hint}")
            if device.type == "cuda":  # A send blocks its stream until it is received.
                self._streams[self._queues[key]] = torch.cuda.Stream(device, priority=-1)
        return self._queues[key]

    def close(self, *, aborts_sends: bool) -> None:
        """Aborts the open receives, and waits for the open sends unless told to abort them."""
        for (_, to, _), queue in self._queues.items():
            if aborts_sends or to == self._rank:
                queue.abort()
        for queue in self._queues.values():
            queue.close()
        self._rendezvous.close()
