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

from ..._core import Checkpoint
from ...errors import ArgumentError, OrderError
from .._compat import tree_map_only
from .._objects import broadcast_object, from_bytes, to_bytes
from .._shard.engine_state import EngineState
from .._shard.params import ParamInfo
from .fused import States
from .probe import ELEMENTWISE, probe, watching
from .rule import group_settings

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

    def __init__(self, engine_state: EngineState, optimizer: optim.Optimizer) -> None:
        self._engine_state = engine_state
        self._optimizer = optimizer
        self._own: dict[ParamInfo, nn.Parameter] = {}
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
            for number, group in enumerate(group_settings(self._optimizer.param_groups))
            for key, value in group.items()
            if (text := _spelled(value)) is not None
        }

    def _compare_settings(self) -> None:
        """Collective. Ranks that differ would step the parts of one tensor differently."""
        self._given.update(self._settings().items() - self._left.items())
        texts = [f"{name} {text}" for name, text in sorted(self._given.items())]
        digest = hashlib.sha256(repr(texts).encode()).hexdigest()[:8]
        rates = ", ".join(text for text in texts if text.startswith("lr "))[:200]
        comm = self._engine_state.comm
        comm.barrier(
            f"an update with {rates} (all settings: {digest})", stream=self._engine_state.stream
        )
        comm.wait()

    def _open(self, max_value: float | None) -> list[ParamInfo]:
        """The parameters that take this step."""
        self._engine_state.open(max_value)
        stepped = self._engine_state.engine.report().stepped
        self._compare_settings()
        return [info for info in self._engine_state.trained if stepped[info.indices[0]]]

    @contextlib.contextmanager
    def _substituted(self) -> Iterator[None]:
        """The groups themselves stay, since schedulers write to them."""
        own = {id(info.param): param for info, param in self._own.items()}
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

    def _step(self, infos: list[ParamInfo]) -> None:
        if infos:
            with self._substituted():
                self._optimizer.step()
        for param in self._own.values():
            param.grad = None

    def _publish(self) -> None:
        self._left = self._settings()
        if self._engine_state.is_edited():
            raise OrderError(
                f"{type(self._optimizer).__name__} writes to parameters that it does not take from "
                "its param_groups, so it cannot be sharded"
            )
        self._engine_state.engine.update(stream=self._engine_state.stream)

    def _state(self, info: ParamInfo) -> dict[str, Any]:
        state: dict[str, Any] = self._states.get(self._own[info], {})
        return state

    def _placed(self, info: ParamInfo, key: object, value: Any) -> Any:
        """Where PyTorch's `load_state_dict` would put it."""
        group = self._optimizer.param_groups[info.group]
        if key == "step" and not group.get("fused") and not group.get("capturable"):
            return value
        return tree_map_only(Tensor, lambda each: each.to(self._own[info].device), value)


class ElementRule(_Rule):
    """Its tensors of state live in the engine, which saves and reshards them."""

    stored_name = "ElementRule"

    def __init__(
        self, engine_state: EngineState, optimizer: optim.Optimizer, keys: set[str], is_sure: bool
    ) -> None:
        super().__init__(engine_state, optimizer)
        self._masters = {info: engine_state.master_shard(info)[0] for info in engine_state.trained}
        self._own = {info: nn.Parameter(master) for info, master in self._masters.items()}
        self._is_sure = is_sure
        self._shards: dict[str, dict[ParamInfo, Tensor]] = {}
        for key in sorted(keys):
            self._shards_of(key)

    def _shards_of(self, key: str) -> dict[ParamInfo, Tensor]:
        if key not in self._shards:
            self._engine_state.engine.add_state(f"own.{key}")
            self._shards[key] = {
                info: self._engine_state.shard(info, f"own.{key}") for info in self._own
            }
        return self._shards[key]

    def step(self, max_value: float | None) -> None:
        infos = self._open(max_value)
        for info in infos:
            self._own[info].grad = self._engine_state.grad_shards.of[info]
        with watching(not self._is_sure) as found:
            self._step(infos)
        if found:
            raise OrderError(
                f"{type(self._optimizer).__name__} has used {found[0]}, which needs whole tensors, "
                'and this step is wrong. Pass partition="tensors" or "none" to shard().'
            )
        for info in infos:
            param, state = self._own[info], self._state(info)
            param.data = _moved_to(self._masters[info], param.data)
            for key, value in state.items():
                if isinstance(value, Tensor) and value.ndim > 0:
                    state[key] = _moved_to(self._shards_of(key)[info], value)
        self._publish()

    def export_states(self, root: int) -> States:
        return {
            info: {
                key: self._engine_state.fetch(info, f"own.{key}", root)
                if self._is_shard(key, value)
                else copy.deepcopy(value)
                for key, value in self._state(info).items()
            }
            for info in self._own
            if self._state(info)
        }

    def _is_shard(self, key: str, value: object) -> bool:
        return isinstance(value, Tensor) and (key in self._shards or value.ndim > 0)

    def import_states(self, states: States) -> None:
        self._states.clear()
        for info, given in states.items():
            state = self._states[self._own[info]]
            for key, value in given.items():
                if self._is_shard(key, value):
                    state[key] = self._shards_of(key)[info]
                    self._engine_state.assign(info, f"own.{key}", value)
                else:
                    state[key] = self._placed(info, key, copy.deepcopy(value))

    def blobs(self) -> Blobs:
        """For each parameter, the keys of its shards, and the rest of its state."""
        states = {}
        for info in self._own:
            keys = [key for key, value in self._state(info).items() if self._is_shard(key, value)]
            states[info.name] = (
                keys,
                {k: v for k, v in self._state(info).items() if k not in keys},
            )
        return {"torch.scalars": to_bytes(states)}, {}

    def prepare_load(self, checkpoint: Checkpoint) -> Callable[[], None]:
        saved = from_bytes(checkpoint.blob("torch.scalars") or to_bytes({}))
        for key in sorted({key for keys, _ in saved.values() for key in keys}):
            self._shards_of(key)

        def finish() -> None:
            for info, param in self._own.items():
                if info.name in saved:
                    keys, rest = saved[info.name]
                    state = {key: self._placed(info, key, value) for key, value in rest.items()}
                    self._states[param] = state | {k: self._shards[k][info] for k in keys}

        return finish


def _moved_to(home: Tensor, values: Tensor) -> Tensor:
    return home if values.data_ptr() == home.data_ptr() else home.copy_(values.detach())


class TensorRule(_Rule):
    """Each tensor has one rank that keeps its state and steps it."""

    stored_name = "TensorRule"

    def __init__(self, engine_state: EngineState, optimizer: optim.Optimizer, ranks: int) -> None:
        super().__init__(engine_state, optimizer)
        loads = [0] * ranks
        self._owners: dict[ParamInfo, int] = {}
        for info in sorted(engine_state.trained, key=lambda info: -info.param.numel()):
            self._owners[info] = loads.index(min(loads))
            loads[self._owners[info]] += info.param.numel()
        self._device = engine_state.master_shard(engine_state.trained[0])[0].device
        mine = [
            info for info in engine_state.trained if self._owners[info] == engine_state.comm.rank
        ]
        self._own = {info: nn.Parameter(torch.empty(0, device=self._device)) for info in mine}

    def step(self, max_value: float | None) -> None:
        engine_state, infos = self._engine_state, self._open(max_value)
        stepping = set(infos)
        # An optimizer may read, or even change, the parameters that have no gradient.
        for info in engine_state.trained if infos else ():
            owner = self._owners[info]
            master = engine_state.fetch(info, "master", owner, self._device)
            gradient = (
                engine_state.fetch(info, "grad", owner, self._device) if info in stepping else None
            )
            if master is not None:
                self._own[info].data, self._own[info].grad = master, gradient
        self._step([info for info in infos if info in self._own])
        for info in engine_state.trained if infos else ():
            engine_state.assign(info, "master", self._own.get(info), self._owners[info])
        for param in self._own.values():
            param.data = param.new_empty(0)
        self._publish()

    def export_states(self, root: int) -> States:
        states = {}
        for info in self._engine_state.trained:
            own = (
                from_bytes(to_bytes(self._state(info)), trusted=True) if info in self._own else None
            )
            state = broadcast_object(self._engine_state.comm, own, self._owners[info])
            if state and self._engine_state.comm.rank == root:
                states[info] = state
        return states

    def import_states(self, states: States) -> None:
        self._states.clear()
        self._adopt({info: copy.deepcopy(states[info]) for info in self._own if info in states})

    def _adopt(self, states: States) -> None:
        for info, state in states.items():
            placed = {key: self._placed(info, key, value) for key, value in state.items()}
            self._states[self._own[info]] = placed

    def blobs(self) -> Blobs:
        owners = {info.name: owner for info, owner in self._owners.items()}
        own = {f"torch.state.{info.name}": to_bytes(self._state(info)) for info in self._own}
        return {"torch.owners": to_bytes(owners)}, own

    def prepare_load(self, checkpoint: Checkpoint) -> Callable[[], None]:
        owners = from_bytes(checkpoint.blob("torch.owners") or to_bytes({}))
        states = {
            info: from_bytes(checkpoint.blob(f"torch.state.{info.name}", owners[info.name]) or b"")
            for info in self._own
            if info.name in owners
        }
        return lambda: self._adopt(states)


def choose_rule(
    optimizer: optim.Optimizer, partition: Partition | None
) -> Callable[[EngineState], ElementRule | TensorRule]:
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
            return lambda engine_state: ElementRule(
                engine_state, optimizer, verdict.keys, type(optimizer) in ELEMENTWISE
            )
        if partition:
            raise ArgumentError(f'{name} needs whole tensors, so partition cannot be "elements"')
    spreads = partition == "tensors" or (partition is None and is_per_tensor)
    return lambda engine_state: TensorRule(
        engine_state, optimizer, engine_state.comm.size if spreads else 1
    )
