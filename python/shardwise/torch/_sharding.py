"""`shard`, and what it leaves on a model."""

import contextlib
import functools
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar, Unpack, overload

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .. import _core
from ..errors import ArgumentError, OrderError
from . import _compat
from ._connect import communicator
from ._optim.driver import OptimizerDriver
from ._optim.external import choose_rule, common_state_in
from ._optim.fused import FusedRule, settings_of
from ._optim.optimizer import ShardedOptimizer
from ._optim.state_guard import StateGuard
from ._options import Options, check, engine_settings, stage_of
from ._shard import meta
from ._shard.backward import BackwardHooks, weakly
from ._shard.buffer_sync import BufferSync
from ._shard.buffers import Buffers
from ._shard.engine_state import EngineState
from ._shard.inputs import Inputs
from ._shard.masters import Masters
from ._shard.params import ParamInfo, assign_units, choose_units, list_params
from ._shard.units import Units
from ._shard.untrained import UntrainedParams
from ._tensors import copy_of, rebind

M = TypeVar("M", bound=nn.Module)


def _device_of(model: nn.Module, given: torch.device | str | int | None) -> torch.device:
    devices = (
        {p.device for p in model.parameters() if not p.is_meta}
        if given is None
        else {torch.device(given)}
    )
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
    """The model owns it, and nothing in it owns the model: dropping that frees the engines."""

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
        self.uneven_loop: object = None
        self._refusal: Any = None
        self.stage = stage_of(stage, options)
        if not optimizers and self.stage in (1, 2):
            self.stage = 0
        check(options, max_grad_norm)
        if any(vars(module).get("_shardwise") for module in self.model.modules()):
            raise OrderError("the model, or a module of it, is sharded already")

        self.infos = list_params(model, optimizers)
        modules = [model]
        if self.stage == 3:
            modules = choose_units(
                model, options.get("units"), options.get("min_num_params", 1 << 20)
            )
        assign_units(model, modules, self.infos)
        for number in range(len(optimizers)):
            if all(info.optimizer != number for info in self.infos):
                raise ArgumentError(f"no parameter of optimizer {number} requires a gradient")
        states = [_initial_states(optimizer) for optimizer in optimizers]
        fused = [settings_of(optimizer) for optimizer in optimizers]
        rules = [
            functools.partial(FusedRule, optimizer=each)
            if settings
            else choose_rule(each, options.get("partition"))
            for each, settings in zip(optimizers, fused, strict=True)
        ]
        on_meta = meta.modules_to_initialize(model, options.get("param_init_fn"))

        device = _device_of(model, options.get("compute_device"))
        self.comm = communicator(options.get("process_group"), device)
        dtype = options.get("compute_dtype") or (
            torch.bfloat16 if options.get("mixed_precision") else None
        )
        self.buffers = Buffers(model, self.infos)
        self.buffers.move(model, device, options.get("buffer_dtype"))
        groups = [
            f or [_core.external()] * len(o.param_groups)
            for f, o in zip(fused, optimizers, strict=True)
        ]
        self.engine_states = [
            self._make_part(i, each, modules, dtype) for i, each in enumerate(groups or [None])
        ]
        self.engine_state_of = {
            info: engine_state for engine_state in self.engine_states for info in engine_state.infos
        }

        # From here on the parameters are the engine's.
        for info in self.infos:
            if not info.param.is_meta:
                self._commit(info)
        meta.initialize(on_meta, options.get("param_init_fn"), self.infos, device, self._commit)
        self.buffer_sync = BufferSync(
            self.buffers, self.comm, [p.engine for p in self.engine_states]
        )
        self.buffer_sync.now()
        self.units = Units(model, modules, self.engine_states) if self.stage == 3 else None
        self.backward = BackwardHooks(self.engine_states, self.buffer_sync)
        if self.units:
            self.units.backward, self.backward.find_units = self.backward, weakref.ref(self.units)
        if optimizers and options.get("broadcast_buffers", True):
            self.buffer_sync.start(model)
        self._untrained = UntrainedParams(model, self.infos)
        self.backward.after_pass = weakly(self._untrained.refuse_gradients)
        self._recurrent = [module for module in model.modules() if isinstance(module, nn.RNNBase)]
        for module in self._recurrent:  # cuDNN would move the weights into memory of its own.
            vars(module)["flatten_parameters"] = _do_nothing
        self._inputs = Inputs(model, dtype) if dtype else None
        rounded = {
            info: engine_state
            for info, engine_state in self.engine_state_of.items()
            if engine_state.is_rounded(info)
        }
        self.masters = Masters(model, rounded) if rounded else None
        for engine_state in self.engine_states:
            engine_state.note_weights(engine_state.infos)

        self.drivers: list[OptimizerDriver] = []
        for optimizer, engine_state, rule, state in zip(
            optimizers, self.engine_states, rules, states, strict=False
        ):
            common_state = common_state_in(optimizer.state)
            optimizer.state.clear()
            driver = OptimizerDriver(
                optimizer,
                engine_state,
                self.backward,
                rule(engine_state),
                max_grad_norm,
                options.get("max_grad_value"),
            )
            if state:
                driver.import_states(state)
            driver.rule.set_common_state(common_state)
            self.drivers.append(driver)
        vars(model).update(_shardwise=self, no_sync=functools.partial(_no_sync, self))

    @property
    def model(self) -> nn.Module:
        model = self._model()
        assert model is not None
        return model

    def _make_part(
        self,
        number: int,
        groups: list[_core.Optimizer] | None,
        modules: list[nn.Module],
        dtype: torch.dtype | None,
    ) -> EngineState:
        """The first also has what no optimizer trains."""
        infos = [info for info in self.infos if (info.optimizer or 0) == number]
        used = sorted({info.unit for info in infos})
        units = [modules[unit] for unit in used]
        settings = engine_settings(
            self._options, self.stage, groups, units, self.model, self.comm.device
        )
        return EngineState(
            self.comm, infos, dtype, {unit: i for i, unit in enumerate(used)}, settings
        )

    def _commit(self, info: ParamInfo) -> None:
        engine_state, param = self.engine_state_of[info], info.param
        engine_state.assign_weights(info, param)
        if param.dtype != engine_state.dtypes[info] or param.device != engine_state.device:
            param.grad = None
        if self.stage == 3:
            param.data = torch.empty(
                (), dtype=engine_state.dtypes[info], device=engine_state.device
            ).expand(param.shape)
        else:
            param.data = engine_state.weights(info)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # A copy of the model is not sharded.

    def cast(self, inputs: Any) -> Any:
        """Prepares floats for mixed precision, as a call of the model does."""
        return self._inputs.mark(inputs) if self._inputs else inputs

    def prepare(self) -> None:
        """Before the state is read or replaced. Collective."""
        self.backward.finish()
        if self.units:
            self.units.release_all()
        for engine_state in self.engine_states:
            engine_state.notice_clearing()
            engine_state.adopt_edits()

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        """If it fails, the weights may differ between the ranks, and the model refuses to run."""
        if self._refusal is None:
            self._refusal = self.model.register_forward_pre_hook(_refuse_half_loaded)
        try:
            yield
        finally:
            for engine_state in self.engine_states:
                engine_state.note_weights(engine_state.infos)
        self._refusal.remove()
        self._refusal = None
        self.buffer_sync.forget()

    def remove(self) -> None:
        self.prepare()
        wholes = {}
        for info, engine_state in self.engine_state_of.items():
            for root in range(self.comm.size):
                if (values := engine_state.fetch_weights(info, root)) is not None:
                    wholes[info] = values
        self._detach(wholes)

    def abandon(self) -> None:
        """As `remove`, up to stage 2, from this rank's weights alone."""
        self._detach({e: copy_of(e.param, "cpu", e.dtype) for e in self.infos})

    def _detach(self, wholes: dict[ParamInfo, Tensor]) -> None:
        hooked = self.backward, self.units, self.buffer_sync, self._untrained, self._inputs
        for each in (*hooked, self.masters):
            if each is not None:
                each.remove()
        for module in self._recurrent:
            del vars(module)["flatten_parameters"]
        for engine_state in self.engine_states:
            engine_state.detach()
        for info, values in wholes.items():
            info.param.grad = None
            rebind(info.param, values)
        for buffer in self.buffers.all():
            buffer.data = buffer.data.to("cpu", self.buffers.dtypes.get(id(buffer), buffer.dtype))
        for driver in self.drivers:
            driver.detach()
        del vars(self.model)["_shardwise"], vars(self.model)["no_sync"]


def _initial_states(optimizer: Optimizer) -> dict[int, dict[str, Any]]:
    """What it has from its constructor or from earlier steps."""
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
    sharding = vars(model).get("_shardwise") or vars(_compat.uncompiled_module(model)).get(
        "_shardwise"
    )
    if not isinstance(sharding, Sharding):
        raise ArgumentError("the model has not been through shard()")
    return sharding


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
    """Trains the model on all ranks from rank 0's weights, at ZeRO stage 0 to 3; by default 2.

    Collective. Returns the same model, which now has `no_sync()`, and the optimizer to use from
    here on, or a list for a list. With no optimizer the model is for inference.
    """
    plain = [optimizer] if isinstance(optimizer, Optimizer) else list(optimizer or ())
    sharding = Sharding(model, plain, stage, max_grad_norm, options)
    sharded = [ShardedOptimizer(driver) for driver in sharding.drivers]
    return model, sharded[0] if isinstance(
        optimizer, Optimizer
    ) else None if optimizer is None else sharded


def unshard(model: M) -> M:
    """Makes the model plain again, whole and on the CPU of every rank. Collective.

    Its optimizers no longer step, but still give their state.
    """
    sharding_of(model).remove()
    return model
