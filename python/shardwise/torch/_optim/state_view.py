"""What `optimizer.state` is while the state is sharded.

It has the plain optimizer's keys and whole tensors, which this rank reads alone when the program
touches them. What the program changes stays on this rank until `commit`.
"""

import contextlib
import copy
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

from torch import Tensor

from .._shard.hooks import weak_callback
from .._shard.params import ParamInfo
from .._shard.wholes import Wholes
from .._tensors import is_strided
from .rule import Rule


class _SnapshotOnCopy:
    """A view whose copies and pickles are plain dicts."""

    def copy(self) -> dict[Any, Any]:
        return dict(self.items())  # type: ignore[attr-defined]

    def __deepcopy__(self, memo: dict[int, Any]) -> dict[Any, Any]:
        return copy.deepcopy(self.copy(), memo)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (self.copy(),)

    def __repr__(self) -> str:
        return repr(self.copy())


class ParamState(_SnapshotOnCopy, MutableMapping[str, Any]):
    """The state of one parameter."""

    def __init__(self, view: "StateView", info: ParamInfo) -> None:
        self._view, self._info = view, info

    def __iter__(self) -> Iterator[str]:
        return iter(self._view.keys_of(self._info))

    def __len__(self) -> int:
        return len(self._view.keys_of(self._info))

    def __contains__(self, key: object) -> bool:
        return key in self._view.keys_of(self._info)

    def __getitem__(self, key: str) -> Any:
        if key not in self:
            raise KeyError(key)
        return self._view.value_of(self._info, key)

    def __setitem__(self, key: str, value: Any) -> None:
        self._view.assign(self._info, key, value)

    def __delitem__(self, key: str) -> None:
        if key not in self:
            raise KeyError(key)
        self._view.delete(self._info, key)

    def clear(self) -> None:
        for key in list(self):
            self._view.delete(self._info, key)


def snapshot_of(state: Any) -> Any:
    """Returns a copy of an entry of `optimizer.state`, with its tensors on the CPU."""
    if isinstance(state, ParamState):
        return {key: snapshot_of(state[key]) for key in state}
    return state.to("cpu", copy=True) if isinstance(state, Tensor) else copy.deepcopy(state)


class StateView(_SnapshotOnCopy, MutableMapping[Any, Any]):
    def __init__(self, rule: Rule) -> None:
        # The entries of tensors that are not trained, which no step reads.
        self._others: dict[Any, Any] = {}
        self.use(rule)

    def use(self, rule: Rule) -> None:
        """Goes on with the rule of another engine, after a `commit`."""
        # The rule has the plain optimizer, which has this.
        self._rule: Rule = weakref.proxy(rule)
        # By the `id` of each parameter, and of whatever stands in for it.
        self.infos = {id(info.param): info for info in rule.owner.trained}
        self.forget()

    def forget(self) -> None:
        """Drops the changes and the ties to earlier tensors, since the state has been replaced."""
        self._wholes = Wholes[tuple[ParamInfo, str]](weak_callback(self._read))
        self._assigned: defaultdict[ParamInfo, dict[str, Any]] = defaultdict(dict)
        self._deleted: defaultdict[ParamInfo, set[str]] = defaultdict(set)
        self._keys: dict[ParamInfo, dict[str, bool]] = {}

    def refresh(self) -> None:
        """Follows a step."""
        self._keys = {}
        self._wholes.refresh()

    @contextlib.contextmanager
    def hidden(self) -> Iterator[None]:
        """A scope in which no parameter seems to have state, so that no other rank is asked."""
        self._keys = {info: {} for info in self._rule.owner.trained}
        try:
            yield
        finally:
            self._keys = {}

    def has_changes(self) -> bool:
        return bool(self._assigned or self._deleted or self._wholes.changed())

    def commit(self, wait_for_others: Callable[[], None]) -> None:
        """Gives the rule the changes. Collective.

        A rank finds its changes by comparing with the stored state. So none may store any until
        all have done that, which `wait_for_others` sees to.
        """
        changes: defaultdict[ParamInfo, dict[str, Any]] = defaultdict(dict)
        for (info, key), values in self._wholes.changed().items():
            changes[info][key] = values
        wait_for_others()
        for info in self._rule.owner.trained if changes or self._assigned or self._deleted else ():
            assigned, deleted = self._assigned.pop(info, {}), self._deleted.pop(info, set())
            if changes[info] or assigned or deleted:
                self._rule.write_state(info, changes[info] | assigned, deleted)
        self.refresh()

    # One parameter's state.

    def _read(self, place: tuple[ParamInfo, str]) -> Tensor:
        values: Tensor = self._rule.read_state(*place)
        return values

    def _stored_keys(self, info: ParamInfo) -> dict[str, bool]:
        if info not in self._keys:
            self._keys[info] = self._rule.state_keys(info)
        return self._keys[info]

    def keys_of(self, info: ParamInfo) -> list[str]:
        kept = [key for key in self._stored_keys(info) if key not in self._deleted.get(info, ())]
        return list(dict.fromkeys([*kept, *self._assigned.get(info, ())]))

    def value_of(self, info: ParamInfo, key: str) -> Any:
        if key in self._assigned.get(info, ()):
            return self._assigned[info][key]
        if self._stored_keys(info)[key]:
            return self._wholes.get((info, key))
        return self._rule.read_state(info, key)

    def assign(self, info: ParamInfo, key: str, value: Any) -> None:
        self._deleted.get(info, set()).discard(key)
        if is_strided(value) and self._stored_keys(info).get(key):
            self._assigned.get(info, {}).pop(key, None)
            self._wholes.put((info, key), value)
        else:
            self._wholes.forget((info, key))
            self._assigned[info][key] = value

    def delete(self, info: ParamInfo, key: str) -> None:
        self._wholes.forget((info, key))
        self._assigned.get(info, {}).pop(key, None)
        if key in self._stored_keys(info):
            self._deleted[info].add(key)

    # The mapping, which like the plain one gives an empty state for a parameter that has none.

    def _table_of(self, key: Any) -> dict[Any, Any]:
        return self._rule.common if isinstance(key, str) else self._others

    def __getitem__(self, key: Any) -> Any:
        info = self.infos.get(id(key))
        return self._table_of(key).setdefault(key, {}) if info is None else ParamState(self, info)

    def __setitem__(self, key: Any, state: Any) -> None:
        if id(key) not in self.infos:
            self._table_of(key)[key] = state
            return
        entries, own = dict(state), self[key]
        for name in set(own) - entries.keys():
            del own[name]
        own.update(entries)

    def __delitem__(self, key: Any) -> None:
        if key not in self:
            raise KeyError(key)
        if id(key) in self.infos:
            self[key].clear()
        else:
            del self._table_of(key)[key]

    def __contains__(self, key: object) -> bool:
        info = self.infos.get(id(key))
        return key in self._table_of(key) if info is None else bool(self.keys_of(info))

    def __iter__(self) -> Iterator[Any]:
        params = [info.param for info in self._rule.owner.trained if self.keys_of(info)]
        return iter([*params, *self._others, *self._rule.common])

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self else default

    def setdefault(self, key: Any, default: Any = None) -> Any:
        if key not in self:
            self[key] = default
        return self[key]

    def pop(self, key: Any, *default: Any) -> Any:
        if key not in self:
            return {}.pop(key, *default)
        state = self[key].copy() if id(key) in self.infos else self[key]
        del self[key]
        return state

    def clear(self) -> None:
        for key in list(self):
            del self[key]

    def replace(self, states: Mapping[Any, Any]) -> None:
        """Does what assigning `optimizer.state` would."""
        if states is not self:
            entries = {
                key: dict(v) if isinstance(v, ParamState) else v for key, v in states.items()
            }
            self.clear()
            self.update(entries)
