"""The rules for every optimizer that the engine cannot run itself.

The plain optimizer's own `step` does the arithmetic. For the time of that call its groups hold
*proxies* in place of the model's parameters: fp32 parameters with the master weights as their
values, either this rank's flat shards or whole tensors. Afterwards the engine casts the masters and
sends them to all ranks.
"""

import contextlib
import copy
import hashlib
import numbers
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, Literal, Self, cast

import torch
from torch import Tensor, nn, optim

from ...errors import ArgumentError, OrderError
from .._compat import tree_map_only
from .._objects import broadcast_object, from_bytes, to_bytes
from .._shard.engine_state import EngineState
from .._shard.hooks import weak_callback
from .._shard.params import ParamInfo
from .probe import probe, watch_operations
from .rule import (
    BlobReader,
    Blobs,
    Rule,
    States,
    check_shape,
    common_state_in,
    copy_if_tensor,
    describe_keys,
    group_settings,
)
from .state_server import StateServer

Partition = Literal["elements", "tensors", "none"]


def _setting_text(value: object) -> str | None:
    """Returns a setting as text that ranks can compare, or None if it is of another kind."""
    if isinstance(value, tuple | list):
        return f"({', '.join(str(_setting_text(each)) for each in value)})"
    if isinstance(value, numbers.Real) or (isinstance(value, Tensor) and value.numel() == 1):
        return repr(float(value))
    return value if isinstance(value, str) else None


def _digest(texts: list[str]) -> str:
    return hashlib.sha256(repr(texts).encode()).hexdigest()[:8]


def _moved_to(target: Tensor, values: Tensor) -> Tensor:
    """Returns `target`, with `values` copied into it unless they lie there already."""
    return target if values.data_ptr() == target.data_ptr() else target.copy_(values.detach())


class _ExternalRule(Rule):
    """Runs the plain optimizer on proxies, which a subclass provides."""

    def __init__(self, owner: EngineState, optimizer: optim.Optimizer) -> None:
        super().__init__(owner, optimizer)
        self._proxies: dict[ParamInfo, nn.Parameter] = {}
        # The plain optimizer's `state` while it steps, by proxy.
        self._states: defaultdict[Any, Any] = defaultdict(dict)
        # What the program has changed in the state since the latest step, for the ranks to compare.
        self._changes: list[str] = []
        self.forget_settings()

    def forget_settings(self) -> None:
        # The settings as the latest step left them, and as the program last set them. They differ
        # if the optimizer keeps numbers of its own in its groups. Only the program's are compared,
        # since not every rank need run the optimizer.
        self._after_step: dict[str, str] = {}
        self._from_program: dict[str, str] = {}

    def take_over(self, old: Self) -> None:
        exported = {info.name: state for info, state in old.export_states(0).items()}
        by_name = broadcast_object(self.owner.comm, exported)
        names = {id(info.param): info.name for info in old.owner.trained}
        states = {info: by_name.get(names.get(id(info.param))) for info in self.owner.trained}
        self.import_states({info: state for info, state in states.items() if state})
        self.common = old.common
        self._after_step, self._from_program = old._after_step, old._from_program

    def _settings(self) -> dict[str, str]:
        return {
            f"{key} of group {number}": text
            for number, group in enumerate(group_settings(self._optimizer.param_groups))
            for key, value in group.items()
            if (text := _setting_text(value)) is not None
        }

    def _compare_settings(self) -> None:
        """Raises if the ranks' settings differ, by naming a barrier after them. Collective."""
        self._from_program.update(self._settings().items() - self._after_step.items())
        texts = [f"{name} {text}" for name, text in sorted(self._from_program.items())]
        rates = ", ".join(text for text in texts if text.startswith("lr "))[:200]
        comm = self.owner.comm
        label = f"an update with {rates} (all settings: {_digest(texts)})"
        if changes := sorted(self._changes):
            label += f", after changes of the state ({_digest(changes)})"
        self._changes = []
        comm.barrier(label, stream=self.owner.stream)
        comm.wait()

    def join_step(self) -> None:
        self.owner.grads.finalize()
        self.owner.engine.wait()

    def write_state(self, info: ParamInfo, values: dict[str, Any], deleted: set[str]) -> None:
        entries = [f"{key} {_setting_text(value)}" for key, value in values.items()]
        self._changes += [f"{info.name} {each}" for each in (*entries, *deleted)]
        self._store_state(info, values, deleted)

    @abstractmethod
    def _store_state(self, info: ParamInfo, values: dict[str, Any], deleted: set[str]) -> None: ...

    def _begin_step(self) -> list[ParamInfo]:
        """Makes the gradients final, and returns the parameters that take this step."""
        self.owner.grads.finalize()
        stepped = self.owner.engine.report().stepped
        self._compare_settings()
        return [info for info in self.owner.trained if stepped[info.index]]

    @contextlib.contextmanager
    def _with_proxies(self) -> Iterator[None]:
        """Swaps the proxies and their state in. The groups stay, since schedulers write to them."""
        proxies = {id(info.param): proxy for info, proxy in self._proxies.items()}
        groups = self._optimizer.param_groups
        originals = [group["params"] for group in groups]
        for group in groups:
            group["params"] = [proxies[id(p)] for p in group["params"] if id(p) in proxies]
        self._states.update(self.common)
        view, self._optimizer.state = self._optimizer.state, self._states
        try:
            yield
        finally:
            self._states, self._optimizer.state = self._optimizer.state, view
            self.common = common_state_in(self._states)
            for key in self.common:
                del cast(Any, self._states)[key]
            for group, params in zip(groups, originals, strict=True):
                group["params"] = params

    def _step_proxies(self, stepping: list[ParamInfo]) -> None:
        if any(info in self._proxies for info in stepping):
            with self._with_proxies():
                self._optimizer.step()
        for proxy in self._proxies.values():
            proxy.grad = None

    def _end_step(self) -> None:
        """Has the engine turn the new master weights into every rank's weights."""
        self._after_step = self._settings()
        if self.owner.is_edited() or self.owner.wholes.changed():
            raise OrderError(
                f"{type(self._optimizer).__name__} writes to parameters that it does not take from "
                "its param_groups, so it cannot be sharded"
            )
        self.owner.engine.update(stream=self.owner.stream)

    def _state(self, info: ParamInfo) -> dict[str, Any]:
        state: dict[str, Any] = self._states.get(self._proxies[info], {})
        return state

    def _placed(self, info: ParamInfo, key: object, value: Any) -> Any:
        """Returns a value of state on the device where PyTorch's `load_state_dict` would put it."""
        group = self._optimizer.param_groups[info.group]
        if key == "step" and not group.get("fused") and not group.get("capturable"):
            return value
        return tree_map_only(Tensor, lambda each: each.to(self._proxies[info].device), value)

    def _set_states(self, states: States) -> None:
        for info, state in states.items():
            placed = {key: self._placed(info, key, value) for key, value in state.items()}
            self._states[self._proxies[info]] = placed


class ElementRule(_ExternalRule):
    """Steps flat shards, for an optimizer that treats each element by itself.

    Each tensor of its state is a shard in the engine, which saves and reshards it.
    """

    stored_name = "ElementRule"

    def __init__(self, owner: EngineState, optimizer: optim.Optimizer, keys: set[str]) -> None:
        """`keys` are those of the state that are known to have a value for each element."""
        super().__init__(owner, optimizer)
        self._masters = {info: owner.master_shard(info)[0] for info in owner.trained}
        self._proxies = {info: nn.Parameter(master) for info, master in self._masters.items()}
        self._shards: dict[str, dict[ParamInfo, Tensor]] = {}
        for key in sorted(keys):
            self._shards_of(key)

    def _shards_of(self, key: str) -> dict[ParamInfo, Tensor]:
        """Returns each parameter's shard for a key of the state. The first call is collective."""
        if key not in self._shards:
            self.owner.engine.add_state(f"own.{key}")
            self._shards[key] = {i: self.owner.shard(i, f"own.{key}") for i in self._proxies}
        return self._shards[key]

    def _is_shard(self, key: str, value: object) -> bool:
        return isinstance(value, Tensor) and (key in self._shards or value.ndim > 0)

    def step(self) -> None:
        stepping = self._begin_step()
        shards = self.owner.grads.finalize().of
        for info in stepping:
            self._proxies[info].grad = shards[info]
        with watch_operations(self._optimizer) as found:
            self._step_proxies(stepping)
        if found:
            raise OrderError(
                f"{type(self._optimizer).__name__} has used {found[0]}, which needs whole tensors, "
                'and this step is wrong. Pass partition="tensors" or "none" to shard().'
            )
        for info in stepping:  # The optimizer may have made new tensors, outside the engine.
            proxy, state = self._proxies[info], self._state(info)
            proxy.data = _moved_to(self._masters[info], proxy.data)
            for key, value in state.items():
                if isinstance(value, Tensor) and value.ndim > 0:
                    state[key] = _moved_to(self._shards_of(key)[info], value)
        self._end_step()

    def state_keys(self, info: ParamInfo) -> dict[str, bool]:
        return describe_keys(self._state(info))

    def read_state(self, info: ParamInfo, key: str) -> Any:
        value = self._state(info)[key]
        if self._is_shard(key, value):
            return self.owner.read(info, f"own.{key}")
        return copy_if_tensor(value)

    def _store_state(self, info: ParamInfo, values: dict[str, Any], deleted: set[str]) -> None:
        state = self._states[self._proxies[info]]
        for key in deleted:
            del state[key]
        for key, value in values.items():
            check_shape(info, key, value)
            if self._is_shard(key, value):
                state[key] = self._shards_of(key)[info]
                self.owner.assign(info, f"own.{key}", value)
            else:
                state[key] = self._placed(info, key, copy.deepcopy(value))

    def export_states(self, root: int) -> States:
        states: States = {}
        for info in self._proxies:
            for key, value in self._state(info).items():
                if self._is_shard(key, value):
                    whole = self.owner.fetch(info, f"own.{key}", root)
                else:
                    whole = copy.deepcopy(value)
                states.setdefault(info, {})[key] = whole
        return states

    def import_states(self, states: States) -> None:
        for info, given in states.items():
            for key, value in given.items():
                check_shape(info, key, value)
        self._states.clear()
        for info, given in states.items():
            self._store_state(info, given, set())

    def blobs(self) -> Blobs:
        """Returns one blob, with each parameter's keys of shards and the rest of its state."""
        saved = {}
        for info in self._proxies:
            state = self._state(info)
            keys = [key for key, value in state.items() if self._is_shard(key, value)]
            saved[info.name] = keys, {key: state[key] for key in state if key not in keys}
        return {"torch.scalars": to_bytes(saved)}, {}

    def prepare_load(self, read_blob: BlobReader) -> Callable[[], None]:
        saved = from_bytes(read_blob("torch.scalars", None) or to_bytes({}))
        for key in sorted({key for keys, _ in saved.values() for key in keys}):
            self._shards_of(key)

        def finish() -> None:
            for info in self._proxies:
                if info.name in saved:
                    keys, rest = saved[info.name]
                    self._set_states({info: rest})
                    self._state(info).update({key: self._shards[key][info] for key in keys})

        return finish


class TensorRule(_ExternalRule):
    """Steps whole tensors. Each parameter has one rank that keeps its state and steps it."""

    stored_name = "TensorRule"

    def __init__(self, owner: EngineState, optimizer: optim.Optimizer, ranks: int) -> None:
        """Spreads the parameters over the first `ranks` ranks, the largest to the least loaded."""
        super().__init__(owner, optimizer)
        loads = [0] * ranks
        self._rank_of: dict[ParamInfo, int] = {}
        for info in sorted(owner.trained, key=lambda info: -info.param.numel()):
            self._rank_of[info] = loads.index(min(loads))
            loads[self._rank_of[info]] += info.param.numel()
        self._device = owner.master_shard(owner.trained[0])[0].device
        mine = [info for info in owner.trained if self._rank_of[info] == owner.comm.rank]
        self._proxies = {info: nn.Parameter(torch.empty(0, device=self._device)) for info in mine}
        self._server = StateServer(owner.comm, weak_callback(self._state_by_name))

    def _state_by_name(self, name: str) -> dict[str, Any]:
        return next(self._state(info) for info in self._proxies if info.name == name)

    def state_keys(self, info: ParamInfo) -> dict[str, bool]:
        if info in self._proxies:
            return describe_keys(self._state(info))
        return self._server.keys(self._rank_of[info], info.name)

    def read_state(self, info: ParamInfo, key: str) -> Any:
        if info in self._proxies:
            return copy_if_tensor(self._state(info)[key])
        value = self._server.value(self._rank_of[info], info.name, key)
        return (
            value if key == "step" else tree_map_only(Tensor, lambda t: t.to(self._device), value)
        )

    def _store_state(self, info: ParamInfo, values: dict[str, Any], deleted: set[str]) -> None:
        if info in self._proxies:
            kept = {key: value for key, value in self._state(info).items() if key not in deleted}
            self._set_states({info: kept | copy.deepcopy(values)})

    def step(self) -> None:
        if stepping := self._begin_step():
            self._step_whole_tensors(stepping)
        self._end_step()

    def _step_whole_tensors(self, stepping: list[ParamInfo]) -> None:
        owner, with_grad = self.owner, set(stepping)
        # An optimizer may read, or even change, the parameters that have no gradient.
        for info in owner.trained:
            rank = self._rank_of[info]
            master = owner.fetch(info, "master", rank, self._device)
            gradient = owner.fetch(info, "grad", rank, self._device) if info in with_grad else None
            if master is not None:
                self._proxies[info].data, self._proxies[info].grad = master, gradient
        self._step_proxies(stepping)
        for info in owner.trained:
            owner.assign(info, "master", self._proxies.get(info), self._rank_of[info])
        for proxy in self._proxies.values():
            proxy.data = proxy.new_empty(0)

    def export_states(self, root: int) -> States:
        states = {}
        for info in self.owner.trained:
            own = None
            if info in self._proxies:  # This makes a copy with all its tensors on the CPU.
                own = from_bytes(to_bytes(self._state(info)), trusted=True)
            state = broadcast_object(self.owner.comm, own, self._rank_of[info])
            if state and self.owner.comm.rank == root:
                states[info] = state
        return states

    def import_states(self, states: States) -> None:
        self._states.clear()
        self._set_states({i: copy.deepcopy(states[i]) for i in self._proxies if i in states})

    def blobs(self) -> Blobs:
        """Returns each parameter's state as a blob of its rank, and one that names those ranks."""
        ranks = {info.name: rank for info, rank in self._rank_of.items()}
        own = {f"torch.state.{info.name}": to_bytes(self._state(info)) for info in self._proxies}
        return {"torch.owners": to_bytes(ranks)}, own

    def prepare_load(self, read_blob: BlobReader) -> Callable[[], None]:
        ranks = from_bytes(read_blob("torch.owners", None) or to_bytes({}))
        states = {
            info: from_bytes(read_blob(f"torch.state.{info.name}", ranks[info.name]) or b"")
            for info in self._proxies
            if info.name in ranks
        }
        return lambda: self._set_states(states)


def choose_external_rule(
    optimizer: optim.Optimizer, partition: Partition | None
) -> Callable[[EngineState], Rule]:
    """Returns the function that makes an optimizer's rule, once its engine exists.

    An optimizer that is neither known nor seen to be safe to partition runs whole, on rank 0.
    """
    name = type(optimizer).__name__
    if isinstance(optimizer, optim.LBFGS):
        raise ArgumentError(f"{name} cannot be sharded: it evaluates the model again")
    if isinstance(optimizer, optim.SparseAdam):
        raise ArgumentError(f"{name} cannot be sharded: it needs sparse gradients")
    if partition not in (None, "elements", "tensors", "none"):
        raise ArgumentError(
            f'partition is {partition!r}, but must be "elements", "tensors" or "none"'
        )
    if partition in (None, "elements"):
        if (keys := probe(optimizer)) is not None:
            return lambda owner: ElementRule(owner, optimizer, keys)
        if partition:
            raise ArgumentError(f'{name} needs whole tensors, so partition cannot be "elements"')
    is_per_tensor = type(optimizer) in (optim.Adafactor, optim.Muon)
    spreads = partition == "tensors" or (partition is None and is_per_tensor)
    return lambda owner: TensorRule(owner, optimizer, owner.comm.size if spreads else 1)
