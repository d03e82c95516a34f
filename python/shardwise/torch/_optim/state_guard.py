"""What `optimizer.state` is while the state is sharded."""

from collections.abc import Iterator, MutableMapping
from typing import Any, NoReturn

from ...errors import OrderError


class StateGuard(MutableMapping[Any, Any]):
    """A mapping that looks empty while the real state is empty, and raises on any other use."""

    def __init__(self) -> None:
        self.has_state = False
        # Whether the plain optimizer's own `step` is being run for the sharded one.
        self.is_stepping = False

    def refuse_plain_use(self, *_: object) -> None:
        if not self.is_stepping:
            raise OrderError("this optimizer has been sharded: use the one that shard() returned")

    def refuse(self, *_: object) -> NoReturn:
        raise OrderError(
            "the optimizer's state is sharded: use consolidate_state_dict(), state_dict() and "
            "load_state_dict()"
        )

    __getitem__ = __setitem__ = __delitem__ = clear = refuse

    def __len__(self) -> int:
        return self.refuse() if self.has_state else 0

    def __iter__(self) -> Iterator[Any]:
        return iter(range(len(self)))

    def __contains__(self, key: object) -> bool:
        return len(self) > 0

    def __repr__(self) -> str:
        return "<sharded state>" if self.has_state else "{}"
