"""Stage 3: the calls of units, and the nodes through which a backward pass enters each.

Autograd numbers its nodes as it makes them, and runs them from the latest to the earliest. So a
call has a range of numbers. The nodes that have made its outputs are hooked when it returns. But it
may also leave a result elsewhere, such as a side loss in a list or a hidden state that a hook has
taken. So before a backward pass the graph is searched for the other edges that lead into a call.
"""

import bisect
import dataclasses
import threading
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from .. import _compat
from .grad_state import GradState
from .unit import Unit

# How many calls are remembered, beyond some for each unit. A later pass finds only their outputs.
_SPARE_CALLS = 4096
_CALLS_FOR_EACH_UNIT = 16
# The number of the nodes that accumulate a parameter's gradient.
_LEAF_NUMBER = 2**64 - 1


@dataclasses.dataclass(eq=False)
class Call:
    """A call of a module, or one operation on released parameters outside any module."""

    # The `id` of the module, or None for an operation.
    module: int | None
    # The call that it was made in.
    parent: "Call | None"
    # How many scopes of `gathered` it was made in.
    scopes: int
    # The numbers of its nodes. The range is empty until it returns.
    first_node: int
    end_node: int = 0
    units: list[Unit] = dataclasses.field(default_factory=list)
    # The numbers of its nodes that are hooked.
    hooked: set[int] = dataclasses.field(default_factory=set)
    has_inner_calls: bool = False
    # While its backward pass runs: autograd's task, and the engines that take its gradients.
    task: int | None = None
    receivers: list[GradState] = dataclasses.field(default_factory=list)

    def outward(self) -> Iterator["Call"]:
        call: Call | None = self
        while call is not None:
            yield call
            call = call.parent


class CallLog:
    """The latest calls that autograd has recorded. Each thread numbers its nodes by itself."""

    def __init__(self, unit_count: int) -> None:
        self._limit = _SPARE_CALLS + _CALLS_FOR_EACH_UNIT * unit_count
        self._calls: defaultdict[int, list[Call]] = defaultdict(list)

    def begin(self, call: Call) -> None:
        calls = self._calls[threading.get_ident()]
        calls.append(call)
        if len(calls) > 2 * self._limit:
            del calls[: self._limit]
        if call.parent is not None:
            call.parent.has_inner_calls = True

    def side_entries(self, roots: list[Any]) -> Iterator[tuple[Call, Any]]:
        """Yields the nodes that are not hooked, and that a pass from `roots` enters a call by."""
        calls = self._calls.get(threading.get_ident(), [])
        seen = set()
        # Each item is the edges that leave a node, and that node's call.
        waiting: list[tuple[Any, Call | None]] = [([(node, 0) for node in roots if calls], None)]
        while waiting:
            edges, source = waiting.pop()
            is_leaf = source is not None and not source.has_inner_calls
            for node, _ in edges:
                if node is None or (number := _compat.node_number(node)) == _LEAF_NUMBER:
                    continue
                call = source
                if not (is_leaf and source and source.first_node <= number < source.end_node):
                    call = _innermost(calls, number)
                if call is not source and call is not None:
                    entered = set(call.outward()).difference(source.outward() if source else ())
                    yield from ((e, node) for e in entered if e.units and number not in e.hooked)
                if node not in seen:
                    seen.add(node)
                    waiting.append((node.next_functions, call))


def _innermost(calls: list[Call], node: int) -> Call | None:
    after = bisect.bisect_right(calls, node, key=lambda call: call.first_node)
    enclosing = calls[after - 1].outward() if after > 0 else ()
    return next((call for call in enclosing if node < call.end_node), None)
