"""Notices ranks that scale or clamp their shards of one gradient by different numbers."""

from collections.abc import Iterable
from numbers import Real

import torch
from torch import Tensor

from ..._core import Communicator
from ...errors import MismatchError
from .._tensors import gather_rows

# Ranks on different kinds of CPU may compute a factor with different rounding.
_TOLERANCE = 1e-5


class GradEdits:
    """A checksum of one step's edits: the sum of their operands, weighted by parameter."""

    def __init__(self, comm: Communicator) -> None:
        self._comm = comm
        self._device = torch.device(comm.device)
        # On a GPU: whether the ranks have ever differed, and its copy that the host reads late.
        self._has_differed: Tensor | None = None
        self._seen_by_host: Tensor | None = None
        self.clear()

    def clear(self) -> None:
        self._of_numbers = 0.0
        self._of_tensors: Tensor | None = None

    def note(self, positions: Iterable[int], operands: Iterable[object]) -> None:
        """Adds an edit of the gradients at `positions` to the checksum."""
        weight = sum(position + 1 for position in positions)
        for operand in operands:
            if isinstance(operand, Tensor):
                term = operand.detach().to(self._device, torch.float64).abs() * weight
                self._of_tensors = term if self._of_tensors is None else self._of_tensors + term
            elif isinstance(operand, Real):
                self._of_numbers += abs(float(operand)) * weight

    def compare(self) -> None:
        """Raises if the ranks' checksums differ. Collective.

        So as not to wait for a GPU, it raises there only in a later step.
        """
        if self._comm.size == 1:
            return
        own = torch.full([1], self._of_numbers, dtype=torch.float64, device=self._device)
        if self._of_tensors is not None:
            own += self._of_tensors
        sums = gather_rows(self._comm, own)
        differs = ~sums.isclose(sums[0], rtol=_TOLERANCE, atol=0, equal_nan=True).all()
        if self._on_host(differs).tolist():
            raise MismatchError(
                "the ranks have scaled or clamped the gradients by different numbers, but each "
                "has only a shard of their average. Use one number on all ranks. To divide by "
                "the count of tokens, pass weighted=True to shard()."
            )

    def _on_host(self, differs: Tensor) -> Tensor:
        """Returns `differs` on the CPU. From a GPU that is the latest value that has arrived."""
        if not differs.is_cuda:
            return differs
        if self._has_differed is None or self._seen_by_host is None:
            self._has_differed = differs
            self._seen_by_host = torch.zeros((), dtype=torch.bool, device="cpu", pin_memory=True)
        self._has_differed |= differs
        return self._seen_by_host.copy_(self._has_differed, non_blocking=True)
