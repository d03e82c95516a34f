"""Any other optimizer. It steps fp32 stand-ins for the parameters, as shards or whole."""

import contextlib
import copy
import hashlib
import numbers
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal

import torch
from torch import Tensor, nn, optim

from .._core import Checkpoint
from ..errors import ArgumentError, OrderError
from ._compat import tree_map_only
from ._fused import States, settings_in
from ._inventory import Entry
from ._objects import from_bytes, share, to_bytes
from ._part import Part
from ._probe import ELEMENTWISE, probe, watching

Partition = Literal["elements", "tensors", "none"]
Blobs = tuple[dict[str, bytes], dict[str, bytes]]


def common_state_in(state: Mapping[Any, Any]) -> dict[str, Any]:
    """What an optimizer keeps beside the states of its parameters, such as one count of steps."""
    return {key: value for key, value in state.items() if isinstance(key, str)}


def _spelled(value: object) -> str | None:
    if isinstance(value, tuple | list):
        return f"({', '.join(str(_spelled(each)) for each in value)})"
    if isinstance(value, numbers.Real) or (isinstance(value, Tensor) and value.numel() == 1):
        return repr(float(value))
    return value if isinstance(value, str) else None


class _Rule:
    keeps_state = True

    def __init__(self, part: Part, optimizer: optim.Optimizer) -> None:
        self._part = part
        self._optimizer = optimizer
        self._own: dict[Entry, nn.Parameter] = {}
        # The optimizer's `state` while it steps.
        self._states: defaultdict[Any, Any] = defaultdict(dict)
        self.forget_settings()

    def common_state(self) -> dict[str, Any]:
        return common_state_in(self._states)

    def set_common_state(self, state: dict[str, Any]) -> None:
        self._states.update(state)

    def forget_settings(self) -> None:
        # As the latest step left them, and as the program last set them. An optimizer may keep its
        # own numbers there, and need not be stepped on every rank.
        self._left: dict[str, str] = {}
        self._given: dict[str, str] = {}

    def send_settings(self) -> None:
        pass

    def _settings(self) -> dict[str, str]:
        return {
            f"{key} of group {number}": text
            for number, group in enumerate(settings_in(self._optimizer.param_groups))
            for key, value in group.items()
            if (text := _spelled(value)) is not None
        }

    def _compare_settings(self) -> None:
        """Collective. Ranks that differ would step the parts of one tensor differently."""
        self._given.update(self._settings().items() - self._left.items())
        texts = [f"{name} {text}" for name, text in sorted(self._given.items())]
        digest = hashlib.sha256(repr(texts).encode()).hexdigest()[:8]
        rates = ", ".join(text for text in texts if text.startswith("lr "))[:200]
        comm = self._part.comm
        comm.barrier(f"an update with {rates} (all settings: {digest})", stream=self._part.stream)
        comm.wait()

    def _open(self, max_value: float | None) -> list[Entry]:
        """The parameters that take this step."""
        self._part.open(max_value)
        stepped = self._part.engine.report().stepped
        self._compare_settings()
        return [entry for entry in self._part.trained if stepped[entry.indices[0]]]

    @contextlib.contextmanager
    def _substituted(self) -> Iterator[None]:
        """The groups themselves stay, since schedulers write to them."""
        own = {id(entry.param): param for entry, param in self._own.items()}
        groups = self._optimizer.param_groups
        originals = [group["params"] for group in groups]
        for group in groups:
            group["params"] = [own[id(param)] for param in group["params"] if id(param) in own]
        guard, self._optimizer.state = self._optimizer.state, self._states
        try:
            yield
        finally:
            self._states, self._optimizer.state = self._optimizer.state, guard
            for group, params in zip(groups, originals, strict=True):
                group["params"] = params

    def _step(self, entries: list[Entry]) -> None:
        if entries:
            with self._substituted():
                self._optimizer.step()
        for param in self._own.values():
            param.grad = None

    def _publish(self) -> None:
        self._left = self._settings()
        if self._part.is_edited():
            raise OrderError(
                f"{type(self._optimizer).__name__} writes to parameters that it does not take from "
                "its param_groups, so it cannot be sharded"
            )
        self._part.engine.update(stream=self._part.stream)

    def _state(self, entry: Entry) -> dict[str, Any]:
        state: dict[str, Any] = self._states.get(self._own[entry], {})
        return state

    def _placed(self, entry: Entry, key: object, value: Any) -> Any:
        """Where PyTorch's `load_state_dict` would put it."""
        group = self._optimizer.param_groups[entry.group]
        if key == "step" and not group.get("fused") and not group.get("capturable"):
            return value
        return tree_map_only(Tensor, lambda each: each.to(self._own[entry].device), value)


class ElementRule(_Rule):
    """Its tensors of state live in the engine, which saves and reshards them."""

    def __init__(
        self, part: Part, optimizer: optim.Optimizer, keys: set[str], is_sure: bool
    ) -> None:
        super().__init__(part, optimizer)
        self._masters = {entry: part.master_shard(entry)[0] for entry in part.trained}
        self._own = {entry: nn.Parameter(master) for entry, master in self._masters.items()}
        self._is_sure = is_sure
        self._shards: dict[str, dict[Entry, Tensor]] = {}
        for key in sorted(keys):
            self._shards_of(key)

    def _shards_of(self, key: str) -> dict[Entry, Tensor]:
        if key not in self._shards:
            self._part.engine.add_state(f"own.{key}")
            self._shards[key] = {
                entry: self._part.shard(entry, f"own.{key}") for entry in self._own
            }
        return self._shards[key]

    def step(self, max_value: float | None) -> None:
        entries = self._open(max_value)
        for entry in entries:
            self._own[entry].grad = self._part.grad_shards.of[entry]
        with watching(not self._is_sure) as found:
            self._step(entries)
        if found:
            raise OrderError(
                f"{type(self._optimizer).__name__} has used {found[0]}, which needs whole tensors, "
                'and this step is wrong. Pass partition="tensors" or "none" to shard().'
            )
        for entry in entries:
            param, state = self._own[entry], self._state(entry)
            param.data = _moved_to(self._masters[entry], param.data)
            for key, value in state.items():
                if isinstance(value, Tensor) and value.ndim > 0:
                    state[key] = _moved_to(self._shards_of(key)[entry], value)
        self._publish()

    def export_states(self, root: int) -> States:
        return {
            entry: {
                key: self._part.fetch(entry, f"own.{key}", root)
                if self._is_shard(key, value)
                else copy.deepcopy(value)
                for key, value in self._state(entry).items()
            }
            for entry in self._own
            if self._state(entry)
        }

    def _is_shard(self, key: str, value: object) -> bool:
        return isinstance(value, Tensor) and (key in self._shards or value.ndim > 0)

    def import_states(self, states: States) -> None:
        self._states.clear()
        for entry, given in states.items():
            state = self._states[self._own[entry]]
            for key, value in given.items():
                if self._is_shard(key, value):
                    state[key] = self._shards_of(key)[entry]
                    self._part.assign(entry, f"own.{key}", value)
                else:
                    state[key] = self._placed(entry, key, copy.deepcopy(value))

    def blobs(self) -> Blobs:
        """For each parameter, the keys of its shards, and the rest of its state."""
        states = {}
        for entry in self._own:
            keys = [key for key, value in self._state(entry).items() if self._is_shard(key, value)]
            states[entry.name] = (
                keys,
                {k: v for k, v in self._state(entry).items() if k not in keys},
            )
        return {"torch.scalars": to_bytes(states)}, {}

    def prepare_load(self, checkpoint: Checkpoint) -> Callable[[], None]:
        saved = from_bytes(checkpoint.blob("torch.scalars") or to_bytes({}))
        for key in sorted({key for keys, _ in saved.values() for key in keys}):
            self._shards_of(key)

        def finish() -> None:
            for entry, param in self._own.items():
                if entry.name in saved:
                    keys, rest = saved[entry.name]
                    state = {key: self._placed(entry, key, value) for key, value in rest.items()}
                    self._states[param] = state | {k: self._shards[k][entry] for k in keys}

        return finish


def _moved_to(home: Tensor, values: Tensor) -> Tensor:
    return home if values.data_ptr() == home.data_ptr() else home.copy_(values.detach())


class TensorRule(_Rule):
    """Each tensor has one rank that keeps its state and steps it."""

    def __init__(self, part: Part, optimizer: optim.Optimizer, ranks: int) -> None:
        super().__init__(part, optimizer)
        loads = [0] * ranks
        self._owners: dict[Entry, int] = {}
        for entry in sorted(part.trained, key=lambda entry: -entry.param.numel()):
            self._owners[entry] = loads.index(min(loads))
            loads[self._owners[entry]] += entry.param.numel()
        self._device = part.master_shard(part.trained[0])[0].device
        mine = [entry for entry in part.trained if self._owners[entry] == part.comm.rank]
        self._own = {entry: nn.Parameter(torch.empty(0, device=self._device)) for entry in mine}

    def step(self, max_value: float | None) -> None:
        part, entries = self._part, self._open(max_value)
        stepping = set(entries)
        # An optimizer may read, or even change, the parameters that have no gradient.
        for entry in part.trained if entries else ():
            owner = self._owners[entry]
            master = part.fetch(entry, "master", owner, self._device)
            gradient = part.fetch(entry, "grad", owner, self._device) if entry in stepping else None
            if master is not None:
                self._own[entry].data, self._own[entry].grad = master, gradient
        self._step([entry for entry in entries if entry in self._own])
        for entry in part.trained if entries else ():
            part.assign(entry, "master", self._own.get(entry), self._owners[entry])
        for param in self._own.values():
            param.data = param.new_empty(0)
        self._publish()

    def export_states(self, root: int) -> States:
        states = {}
        for entry in self._part.trained:
            own = (
                from_bytes(to_bytes(self._state(entry)), trusted=True)
                if entry in self._own
                else None
            )
            state = share(self._part.comm, own, self._owners[entry])
            if state and self._part.comm.rank == root:
                states[entry] = state
        return states

    def import_states(self, states: States) -> None:
        self._states.clear()
        self._adopt({entry: copy.deepcopy(states[entry]) for entry in self._own if entry in states})

    def _adopt(self, states: States) -> None:
        for entry, state in states.items():
            placed = {key: self._placed(entry, key, value) for key, value in state.items()}
            self._states[self._own[entry]] = placed

    def blobs(self) -> Blobs:
        owners = {entry.name: owner for entry, owner in self._owners.items()}
        own = {f"torch.state.{entry.name}": to_bytes(self._state(entry)) for entry in self._own}
        return {"torch.owners": to_bytes(owners)}, own

    def prepare_load(self, checkpoint: Checkpoint) -> Callable[[], None]:
        owners = from_bytes(checkpoint.blob("torch.owners") or to_bytes({}))
        states = {
            entry: from_bytes(
                checkpoint.blob(f"torch.state.{entry.name}", owners[entry.name]) or b""
            )
            for entry in self._own
            if entry.name in owners
        }
        return lambda: self._adopt(states)


def choose_rule(
    optimizer: optim.Optimizer, partition: Partition | None
) -> Callable[[Part], ElementRule | TensorRule]:
    """What is not known or seen to be safe runs whole, on rank 0."""
    name = type(optimizer).__name__
    if isinstance(optimizer, optim.LBFGS | optim.SparseAdam):
        need = (
            "evaluates the model again"
            if isinstance(optimizer, optim.LBFGS)
            else "needs sparse gradients"
        )
        raise ArgumentError(f"{name} cannot be sharded: it {need}")
    if partition not in (None, "elements", "tensors", "none"):
        raise ArgumentError(
            f'partition is {partition!r}, but must be "elements", "tensors" or "none"'
        )
    is_per_tensor = type(optimizer) in (optim.Adafactor, optim.Muon)
    if partition in (None, "elements"):
        verdict = probe(optimizer)
        if verdict.is_elementwise:
            return lambda part: ElementRule(
                part, optimizer, verdict.keys, type(optimizer) in ELEMENTWISE
            )
        if partition:
            raise ArgumentError(f'{name} needs whole tensors, so partition cannot be "elements"')
    spreads = partition == "tensors" or (partition is None and is_per_tensor)
    return lambda part: TensorRule(part, optimizer, part.comm.size if spreads else 1)
