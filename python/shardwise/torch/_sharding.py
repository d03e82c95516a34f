"""`shard` and `unshard`, and `Sharding`, which puts a sharded model's parts together."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar, Unpack, overload

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from .. import _core
from ..errors import ArgumentError, OrderError
from . import _compat
from ._connect import communicator
from ._optim.driver import OptimizerDriver
from ._optim.external import choose_external_rule
from ._optim.fused import FusedRule, fused_settings
from ._optim.optimizer import ShardedOptimizer
from ._optim.rule import Rule, common_state_in
from ._optim.state_guard import StateGuard
from ._options import Options, check_options, engine_settings, stage_of
from ._shard import meta
from ._shard.backward import BackwardHooks
from ._shard.buffer_sync import BufferSync
from ._shard.buffers import Buffers
from ._shard.engine_state import EngineState
from ._shard.hooks import weak_callback
from ._shard.inputs import InputCaster
from ._shard.masters import MasterHooks
from ._shard.params import ParamInfo, list_params
from ._shard.unit_choice import assign_units, choose_units
from ._shard.unit_hooks import UnitHooks
from ._shard.untrained import UntrainedParams
from ._tensors import copy_of, rebind

M = TypeVar("M", bound=nn.Module)


def _device_of(model: nn.Module, given: torch.device | str | int | None) -> torch.device:
    """Returns the device to compute on: the given one, or else that of the model's parameters."""
    devices = {param.device for param in model.parameters() if not param.is_meta}
    if given is not None:
        devices = {torch.device(given)}
    if len(devices) > 1:
        names = " and ".join(sorted(map(str, devices)))
        raise ArgumentError(f"the model is on {names}: move it to one, or give a compute_device")
    device = devices.pop() if devices else torch.device("cpu")
    if device.type == "cuda" and device.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu") if device.type == "cpu" else device


def _do_nothing() -> None:
    pass


def _refuse_half_loaded(*_: object) -> None:
    raise OrderError("a load has stopped midway: load a whole checkpoint before using the model")


@contextlib.contextmanager
def _no_sync(sharding: "Sharding | None") -> Iterator[None]:
    if sharding is None:
        yield
        return
    before, sharding.backward.syncs = sharding.backward.syncs, False
    try:
        yield
    finally:
        sharding.backward.syncs = before


class Sharding:
    """All that `shard` adds to a model: an engine for each optimizer, and the hooks that feed them.

    The model owns it, as `_shardwise`, and nothing in it owns the model. So dropping the model
    frees the engines at once.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizers: Sequence[Optimizer],
        stage: int | None,
        max_grad_norm: float | None,
        options: Options,
    ) -> None:
        self._model = weakref.ref(model)
        self._options = options
        # A token of the loop of `uneven` that has begun last.
        self.uneven_loop: object = None
        # The hook that keeps the model from running while it is half loaded.
        self._load_guard: RemovableHandle | None = None
        self.stage = stage_of(stage, options)
        if not optimizers and self.stage in (1, 2):
            self.stage = 0

        # All checks come first, so that an error leaves the model as it was.
        check_options(options, max_grad_norm)
        if any(vars(module).get("_shardwise") for module in model.modules()):
            raise OrderError("the model, or a module of it, is sharded already")
        self.infos = list_params(model, optimizers)
        units = [model]
        if self.stage == 3:
            smallest = options.get("min_num_params", 1 << 20)
            units = choose_units(model, options.get("units"), smallest)
        assign_units(units, self.infos)
        for number in range(len(optimizers)):
            if all(info.optimizer != number for info in self.infos):
                raise ArgumentError(f"no parameter of optimizer {number} requires a gradient")
        states = [_initial_states(optimizer) for optimizer in optimizers]
        choices = [_choose_rule(optimizer, options) for optimizer in optimizers]
        on_meta = meta.modules_to_initialize(model, options.get("param_init_fn"))

        device = _device_of(model, options.get("compute_device"))
        self.comm = communicator(options.get("process_group"), device)
        usual_dtype = torch.bfloat16 if options.get("mixed_precision") else None
        self._dtype = options.get("compute_dtype") or usual_dtype
        self.buffers = Buffers(model, self.infos)
        self.buffers.move(model, device, options.get("buffer_dtype"))
        groups: list[list[_core.Optimizer] | None] = [each for each, _ in choices] or [None]
        self.engine_states = [self._create_engine(i, each, units) for i, each in enumerate(groups)]
        self.engine_state_of = {info: each for each in self.engine_states for info in each.infos}

        for info in self.infos:
            if not info.param.is_meta:
                self._move_to_engine(info)
        init = options.get("param_init_fn")
        meta.initialize(on_meta, init, self.infos, device, self._move_to_engine)
        self._add_hooks(units, trains=bool(optimizers))
        self.note_weights()

        self.drivers: list[OptimizerDriver] = []
        limits = max_grad_norm, options.get("max_grad_value")
        for number, optimizer in enumerate(optimizers):
            engine_state, (_, make_rule) = self.engine_states[number], choices[number]
            common_state = common_state_in(optimizer.state)
            optimizer.state.clear()
            rule = make_rule(engine_state)
            driver = OptimizerDriver(optimizer, engine_state, self.backward, rule, *limits)
            if states[number]:
                driver.import_states(states[number])
            rule.set_common_state(common_state)
            self.drivers.append(driver)
        vars(model).update(_shardwise=self, no_sync=functools.partial(_no_sync, self))

    @property
    def model(self) -> nn.Module:
        model = self._model()
        assert model is not None
        return model

    def _create_engine(
        self, number: int, groups: list[_core.Optimizer] | None, units: list[nn.Module]
    ) -> EngineState:
        """Creates an optimizer's engine. The first also has the parameters that none trains."""
        infos = [info for info in self.infos if (info.optimizer or 0) == number]
        used = [units[unit] for unit in sorted({info.unit for info in infos})]
        settings = engine_settings(self._options, self.stage, groups, used, self.model, self.comm)
        return EngineState(self.comm, infos, self._dtype, settings)

    def _move_to_engine(self, info: ParamInfo) -> None:
        """Gives the engine a parameter's values, and frees the parameter's own memory."""
        engine_state, param = self.engine_state_of[info], info.param
        dtype, device = engine_state.dtypes[info], engine_state.device
        engine_state.assign_weights(info, param)
        if param.dtype != dtype or param.device != device:
            param.grad = None
        if self.stage == 3:
            param.data = torch.empty((), dtype=dtype, device=device).expand(param.shape)
        else:
            param.data = engine_state.weights(info)

    def _add_hooks(self, units: list[nn.Module], *, trains: bool) -> None:
        """Hooks the model. The order matters, since some of the hooks go in front of the rest."""
        model, engine_states = self.model, self.engine_states
        self.buffer_sync = BufferSync(self.buffers, self.comm, [e.engine for e in engine_states])
        self.buffer_sync.broadcast()
        self.units = UnitHooks(units, engine_states) if self.stage == 3 else None
        self.backward = BackwardHooks([each.grads for each in engine_states], self.buffer_sync)
        if self.units:
            self.units.backward = self.backward
            self.backward.units = weakref.ref(self.units)
        if trains and self._options.get("broadcast_buffers", True):
            self.buffer_sync.start(model)
        self._untrained = UntrainedParams(model, self.infos)
        self.backward.after_pass = weak_callback(self._untrained.refuse_gradients)
        self._recurrent = [module for module in model.modules() if isinstance(module, nn.RNNBase)]
        for module in self._recurrent:  # cuDNN would move the weights into memory of its own.
            vars(module)["flatten_parameters"] = _do_nothing
        self._caster = InputCaster(model, self._dtype) if self._dtype else None
        rounded = {i: owner for i, owner in self.engine_state_of.items() if owner.is_rounded(i)}
        self.masters = MasterHooks(model, rounded) if rounded else None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # A copy of the model is not sharded.

    def cast(self, inputs: Any) -> Any:
        """Prepares float inputs for mixed precision, as a call of the model does."""
        return self._caster.mark(inputs) if self._caster else inputs

    def note_weights(self) -> None:
        """Tells autograd that the engines have replaced all weights."""
        for engine_state in self.engine_states:
            engine_state.note_weights(engine_state.infos)

    def prepare(self) -> None:
        """Brings the engines up to date, before their state is read or replaced. Collective."""
        self.backward.finish()
        if self.units:
            self.units.release_all()
        for engine_state in self.engine_states:
            engine_state.grads.detect_clearing()
            engine_state.adopt_edits()

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        """The scope of a load. If that fails, ranks may differ, so the model refuses to run."""
        if self._load_guard is None:
            self._load_guard = self.model.register_forward_pre_hook(_refuse_half_loaded)
        try:
            yield
        finally:
            self.note_weights()
        self._load_guard.remove()
        self._load_guard = None
        self.buffer_sync.forget()

    def remove(self) -> None:
        """Makes the model plain again, with its whole weights on every rank's CPU. Collective."""
        self.prepare()
        wholes = {}
        for info, engine_state in self.engine_state_of.items():
            for root in range(self.comm.size):
                if (values := engine_state.fetch_weights(info, root)) is not None:
                    wholes[info] = values
        self._detach(wholes)

    def abandon(self) -> None:
        """Makes the model plain from this rank's weights alone, which works up to stage 2."""
        self._detach({info: copy_of(info.param, "cpu", info.dtype) for info in self.infos})

    def _detach(self, wholes: dict[ParamInfo, Tensor]) -> None:
        hooked = self.backward, self.units, self.buffer_sync, self._untrained, self._caster
        for each in (*hooked, self.masters):
            if each is not None:
                each.remove()
        for module in self._recurrent:
            del vars(module)["flatten_parameters"]
        for engine_state in self.engine_states:
            engine_state.grads.detach()
        for info, values in wholes.items():
            info.param.grad = None
            rebind(info.param, values)
        for buffer in self.buffers.all():
            buffer.data = buffer.data.to("cpu", self.buffers.dtypes.get(id(buffer), buffer.dtype))
        for driver in self.drivers:
            driver.detach()
        del vars(self.model)["_shardwise"], vars(self.model)["no_sync"]


def _choose_rule(
    optimizer: Optimizer, options: Options
) -> tuple[list[_core.Optimizer], Callable[[EngineState], Rule]]:
    """Returns the engine's settings for each group, and the function that makes the rule."""
    if settings := fused_settings(optimizer):
        return settings, lambda owner: FusedRule(owner, optimizer)
    make_rule = choose_external_rule(optimizer, options.get("partition"))
    return [_core.external()] * len(optimizer.param_groups), make_rule


def _initial_states(optimizer: Optimizer) -> dict[int, dict[str, Any]]:
    """Returns the state that an optimizer already has, by the `id` of each parameter."""
    if isinstance(optimizer, ShardedOptimizer) or isinstance(optimizer.state, StateGuard):
        raise OrderError("this optimizer is sharded already")
    states = {id(key): state for key, state in optimizer.state.items() if isinstance(key, Tensor)}
    for state in states.values():
        if any(isinstance(value, Tensor) and value.is_meta for value in state.values()):
            raise ArgumentError(
                f"{type(optimizer).__name__} has made its state on the meta device, where it has "
                "no values"
            )
    return states


def sharding_of(model: nn.Module) -> Sharding:
    for module in (model, _compat.uncompiled_module(model)):
        if isinstance(sharding := vars(module).get("_shardwise"), Sharding):
            return sharding
    raise ArgumentError("the model has not been through shard()")


@overload
def shard(
    model: M,
    optimizer: Optimizer,
    stage: int | None = None,
    max_grad_norm: float | None = None,
    **options: Unpack[Options],
) -> tuple[M, ShardedOptimizer]: ...


@overload
def shard(
    model: M,
    optimizer: Sequence[Optimizer],
    stage: int | None = None,
    max_grad_norm: float | None = None,
    **options: Unpack[Options],
) -> tuple[M, list[ShardedOptimizer]]: ...


@overload
def shard(
    model: M,
    optimizer: None = None,
    stage: int | None = None,
    max_grad_norm: float | None = None,
    **options: Unpack[Options],
) -> tuple[M, None]: ...


def shard(
    model: M,
    optimizer: Optimizer | Sequence[Optimizer] | None = None,
    stage: int | None = None,
    max_grad_norm: float | None = None,
    **options: Unpack[Options],
) -> tuple[M, ShardedOptimizer | list[ShardedOptimizer] | None]:
    """Shards a model and its optimizer over the ranks, from rank 0's weights. Collective.

    Args:
        model: It is changed in place, and gains a `no_sync()` like DDP's.
        optimizer: One optimizer, or a list of them that together have all the parameters that
            require a gradient. With None the model is for inference.
        stage: 0 shards nothing, 1 the optimizer state, 2 the gradients too, and 3 the weights
            too. The default is the preset's stage, or else 2.
        max_grad_norm: Each step clips the norm of an optimizer's gradients to this.
        **options: See `Options`.

    Returns:
        The same model, and the optimizer to use in place of the old one, or a list for a list.
    """
    plain = [optimizer] if isinstance(optimizer, Optimizer) else list(optimizer or ())
    sharding = Sharding(model, plain, stage, max_grad_norm, options)
    sharded = [ShardedOptimizer(driver) for driver in sharding.drivers]
    if isinstance(optimizer, Optimizer):
        return model, sharded[0]
    return model, None if optimizer is None else sharded


def unshard(model: M) -> M:
    """Makes a model plain again, whole and on the CPU of every rank. Collective.

    Args:
        model: A model that `shard` has returned. Its optimizers no longer step afterwards, but
            still give their state.
    """
    sharding_of(model).remove()
    return model
