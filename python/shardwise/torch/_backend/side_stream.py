"""A CUDA stream for asynchronous collectives, so that the caller's stream can compute meanwhile."""

import contextlib
from collections.abc import Iterator

import torch


class SideStream:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device, priority=-1)
        # For the end of each call, the stream that it came from and what holds its tensors.
        # PyTorch would give their memory to that stream's next kernel as soon as they are freed.
        self._in_flight: dict[torch.cuda.Event, tuple[torch.cuda.Stream, object]] = {}

    @contextlib.contextmanager
    def after_current(self, holder: object) -> Iterator[torch.cuda.Event]:
        """A scope whose work runs on this stream, after the current stream's work so far.

        It yields the event that will mark the end of that work, and keeps `holder` until then.
        """
        origin, end = torch.cuda.current_stream(self._device), torch.cuda.Event()
        if not torch.cuda.is_current_stream_capturing():  # A query would spoil a capture.
            for earlier in list(self._in_flight):
                if not earlier.query():
                    break
                self._in_flight.pop(earlier, None)
        self._stream.wait_stream(origin)
        try:
            with self.as_current():
                yield end
        finally:
            end.record(self._stream)
            self._in_flight[end] = origin, holder

    def as_current(self) -> contextlib.AbstractContextManager[None]:
        return torch.cuda.stream(self._stream)

    def wait(self, end: torch.cuda.Event) -> None:
        """Makes the current stream wait for a call."""
        current = torch.cuda.current_stream(self._device)
        current.wait_event(end)
        if self._in_flight.get(end, (None,))[0] == current:
            self._in_flight.pop(end, None)
