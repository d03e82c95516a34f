"""Notices ranks that change one averaged gradient in different ways.

Under DDP their models would drift apart. Here each would keep its change for its own shard.
"""

import weakref
from collections.abc import Iterable

import torch
from torch import Tensor

from ..._core import Communicator
from .._tensors import bytes_of, gather_rows

# Ranks on different kinds of CPU may compute a factor with different rounding.
_TOLERANCE = 1e-5
# For each communicator on a GPU: whether its ranks have ever differed, and a copy for the host.
_flags = weakref.WeakKeyDictionary[object, tuple[Tensor, Tensor]]()


class GradAgreement:
    """Checksums of some changes, weighted by parameter: one of operands, and one of values."""

    def __init__(self, comm: Communicator) -> None:
        self._comm = comm
        self._device = torch.device(comm.device)
        self._of_numbers = 0.0
        self._of_tensors: list[Tensor] = []
        self._of_values = 0

    def note_edit(self, positions: Iterable[int], operand: float | Tensor) -> None:
        weight = sum(position + 1 for position in positions)
        if isinstance(operand, Tensor):
            self._of_tensors.append(operand.to(self._device, torch.float64).abs() * weight)
        else:
            self._of_numbers += abs(operand) * weight

    def note_values(self, position: int, values: Tensor) -> None:
        halves = bytes_of(values).view(torch.int16)
        self._of_values += (position + 1) * int(halves.sum(dtype=torch.int64))

    def differs(self, late_flag: object = None) -> bool:
        """Compares the ranks' checksums. Collective.

        With `late_flag`, an object that stands for a series of calls, it does not wait for a GPU,
        and so tells of a difference there only in a later call.
        """
        if self._comm.size == 1:
            return False
        own = torch.full([2], self._of_numbers, dtype=torch.float64, device=self._device)
        own[1:].fill_(self._of_values % 2**52)
        for term in self._of_tensors:
            own[0] += term
        rows = gather_rows(self._comm, own)
        is_close = rows[:, 0].isclose(rows[0, 0], rtol=_TOLERANCE, atol=0, equal_nan=True)
        differs = ~(is_close & (rows[:, 1] == rows[0, 1])).all()
        if late_flag is None or not differs.is_cuda:
            return bool(differs)
        if late_flag not in _flags:
            seen = torch.zeros((), dtype=torch.bool, device="cpu", pin_memory=True)
            _flags[late_flag] = differs, seen
        ever, seen = _flags[late_flag]
        return bool(seen.copy_(ever.logical_or_(differs), non_blocking=True).tolist())
