"""`Sharding`, which puts a sharded model's parts together."""

import contextlib
import functools
import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from .. import _core
from ..errors import ArgumentError, OrderError
from . import _compat
from ._connect import communicator
from ._first_values import FirstValues
from ._huggingface import saving
from ._optim import late
from ._optim.driver import OptimizerDriver
from ._optim.external import choose_external_rule
from ._optim.fused import FusedRule, fused_settings
from ._optim.optimizer import ShardedOptimizer
from ._optim.rule import Rule, common_state_in
from ._optim.state_view import StateView
from ._options import Options, check_options, engine_settings, stage_of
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
from ._shard.wrappers import refuse_later_wrapping, refuse_wrapped
from ._tensors import copy_of, rebind

# The engine's settings for each of an optimizer's groups, and the function that makes its rule.
RuleChoice = tuple[list[_core.Optimizer], Callable[[EngineState], Rule]]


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


def _refuse_to_run(why: str, *_: object) -> None:
    raise OrderError(why)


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


class ChangeWatcher(Protocol):
    """What `Sharding` needs of the `Regrouper`, which follows changes of what is trained."""

    def catch_up(self) -> None: ...
    def after_pass(self) -> None: ...
    def after_new_group(self) -> None: ...
    def on_untrained_gradient(self, name: str, param: Tensor) -> None: ...
    def remove(self) -> None: ...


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
        make_regrouper: Callable[["Sharding"], ChangeWatcher],
    ) -> None:
        self._model = weakref.ref(model)
        self.options = options
        self.asked_stage = stage_of(stage, options)
        self._max_grad_norm = max_grad_norm
        # A token of the loop of `uneven` that has begun last, and whether this rank has a batch.
        self.uneven_loop: object = None
        self.has_batch: bool | None = None
        # The hook that keeps the model from running while it lacks its weights.
        self._load_guard: RemovableHandle | None = None
        self.stage = 0 if not optimizers and self.asked_stage < 3 else self.asked_stage

        # All checks come first, so that an error leaves the model as it was.
        check_options(options, max_grad_norm)
        refuse_wrapped(model)
        earlier = {module: vars(module).get("_shardwise") for module in model.modules()}
        if earlier[model] or any(each and each.drivers for each in earlier.values()):
            raise OrderError("the model, or a module of it, is sharded already")
        for optimizer in optimizers:
            late.stop_waiting(optimizer)
        self.infos, units = self.lay_out(self.stage, optimizers, [])
        states = [initial_states(optimizer) for optimizer in optimizers]
        choices = [choose_rule(optimizer, options) for optimizer in optimizers]
        device = _device_of(model, options.get("compute_device"))
        self.comm = communicator(options.get("process_group"), device)
        first_values = FirstValues(model, optimizers, self.comm)
        if first_values.has_tied:
            self.infos, units = self.lay_out(self.stage, optimizers, [])
        first_values.plan(self.infos, options.get("param_init_fn"))

        usual_dtype = torch.bfloat16 if options.get("mixed_precision") else None
        self._dtype = options.get("compute_dtype") or usual_dtype
        self.buffers = Buffers(model, self.infos)
        self.buffers.move(model, device, options.get("buffer_dtype"))
        groups = [each for each, _ in choices]
        self._use_engines(self.create_engines(self.stage, self.infos, units, groups))

        first_values.give(self.engine_state_of, device, self._bind)
        if first_values.awaits_load:
            self._await_load(
                "from_pretrained has left the model's weights on the meta device. Call "
                "shardwise.torch.load, or use shardwise.transformers.from_pretrained."
            )
        self.drivers: list[OptimizerDriver] = []
        self.regrouper = make_regrouper(self)
        self._add_lasting_hooks()
        self._hook_engines(units, trains=bool(optimizers))
        self.note_weights()

        for optimizer, (_, make_rule), state in zip(optimizers, choices, states, strict=True):
            self.add_driver(optimizer, make_rule, state)
        refuse_later_wrapping()
        saving.adapt_to(model, is_rounded=self._dtype is not None)
        vars(model).update(_shardwise=self, no_sync=functools.partial(_no_sync, self))

    @property
    def model(self) -> nn.Module:
        model = self._model()
        assert model is not None
        return model

    # Building, which the `Regrouper` does again.

    def lay_out(
        self, stage: int, optimizers: Sequence[Optimizer], earlier: list[ParamInfo]
    ) -> tuple[list[ParamInfo], list[nn.Module]]:
        """Returns the parameters, and the modules of the units. It changes nothing."""
        infos = list_params(self.model, optimizers, earlier)
        units = [self.model]
        if stage == 3:
            smallest = self.options.get("min_num_params", 1 << 20)
            units = choose_units(self.model, self.options.get("units"), smallest)
        assign_units(units, infos)
        for number in range(len(optimizers)):
            if all(info.optimizer != number for info in infos):
                raise ArgumentError(f"no parameter of optimizer {number} requires a gradient")
        return infos, units

    def create_engines(
        self,
        stage: int,
        infos: list[ParamInfo],
        units: list[nn.Module],
        groups: list[list[_core.Optimizer]],
    ) -> list[EngineState]:
        """Creates an engine for each optimizer's `groups`. The first has the frozen parameters too.

        A last one, which never steps, averages the gradients of parameters that no optimizer has.
        """
        members: list[list[ParamInfo]] = [[] for _ in range(len(groups) + 1)]
        for info in infos:
            is_left_over = info.is_trained and info.optimizer is None
            members[-1 if is_left_over else info.optimizer or 0].append(info)
        last = [_core.sgd(lr=0)] if groups else None
        engine_states = []
        for own, own_groups in zip(members, [*groups, last], strict=True):
            if not own:
                continue
            used = [units[unit] for unit in sorted({info.unit for info in own})]
            settings = engine_settings(self.options, stage, own_groups, used, self.model, self.comm)
            if own_groups is last and groups:
                settings.update(grad_order=None)
            engine_states.append(EngineState(self.comm, own, self._dtype, settings))
        return engine_states

    def _use_engines(self, engine_states: list[EngineState]) -> None:
        self.engine_states = engine_states
        for each in engine_states:
            each.claim_params()
        self.engine_state_of = {info: each for each in engine_states for info in each.infos}

    def _bind(self, info: ParamInfo) -> None:
        engine_state, param = self.engine_state_of[info], info.param
        dtype, device = engine_state.dtypes[info], engine_state.device
        if param.dtype != dtype or param.device != device:
            param.grad = None
        if self.stage == 3:
            rebind(param, torch.empty((), dtype=dtype, device=device).expand(param.shape))
        else:
            engine_state.bind(info)

    def _add_lasting_hooks(self) -> None:
        """Adds the hooks that stay when the engines are replaced."""
        model = self.model
        self.buffer_sync = BufferSync(self.buffers, self.comm)
        self.buffer_sync.engines = [each.engine for each in self.engine_states]
        self.buffer_sync.broadcast()
        self.untrained = UntrainedParams(model, weak_callback(self.regrouper.on_untrained_gradient))
        self._recurrent = [module for module in model.modules() if isinstance(module, nn.RNNBase)]
        for module in self._recurrent:  # cuDNN would move the weights into memory of its own.
            vars(module)["flatten_parameters"] = _do_nothing
        self._caster = InputCaster(model, self._dtype) if self._dtype else None

    def _hook_engines(self, units: list[nn.Module], *, trains: bool) -> None:
        """Hooks the model. The order matters, since some of the hooks go in front of the rest."""
        model, engine_states = self.model, self.engine_states
        self.units = UnitHooks(units, engine_states) if self.stage == 3 else None
        if trains and self.options.get("broadcast_buffers", True):
            self.buffer_sync.start(model)
        grad_states, group = (
            [each.grads for each in engine_states],
            self.options.get("process_group"),
        )
        self.backward = BackwardHooks(model, grad_states, self.buffer_sync, group)
        self.backward.after_pass = weak_callback(self.regrouper.after_pass)
        if self.units:
            self.units.backward = self.backward
            self.units.before_training = weak_callback(self.regrouper.catch_up)
            self.backward.units = weakref.ref(self.units)
        self.untrained.reset(self.infos)
        rounded = {i: owner for i, owner in self.engine_state_of.items() if owner.is_rounded(i)}
        self.masters = MasterHooks(model, rounded) if rounded else None
        for engine_state in engine_states:  # No value has changed, so a graph stays valid.
            engine_state.note_weights([])

    def _unhook_engines(self) -> None:
        for hooked in (self.backward, self.units, self.buffer_sync, self.masters):
            if hooked is not None:
                hooked.remove()

    def add_driver(
        self,
        optimizer: Optimizer,
        make_rule: Callable[[EngineState], Rule],
        states: dict[int, dict[str, Any]],
    ) -> OptimizerDriver:
        """Puts an optimizer, with the state that it has, on the next engine."""
        common_state = common_state_in(optimizer.state)
        optimizer.state.clear()
        driver = OptimizerDriver(
            plain=optimizer,
            engine_state=self.engine_states[len(self.drivers)],
            backward=self.backward,
            make_rule=make_rule,
            catch_up=weak_callback(self.regrouper.catch_up),
            after_new_group=weak_callback(self.regrouper.after_new_group),
            max_norm=self._max_grad_norm,
            max_value=self.options.get("max_grad_value"),
        )
        if states:
            driver.import_states(states)
        driver.rule.common = common_state
        self.drivers.append(driver)
        return driver

    def replace_engines(
        self, engine_states: list[EngineState], infos: list[ParamInfo], units: list[nn.Module]
    ) -> None:
        """Moves the parameters and the hooks from the present engines to these."""
        old_units, syncs = self.units, self.backward.syncs
        old_masters = self.masters
        for new, old in itertools.product(engine_states, self.engine_states):
            new.take_over_views(old)
        with_views = {id(info.param) for info in self.infos if self.stage < 3}
        self._unhook_engines()
        self.stage, self.infos = self.asked_stage, infos
        self._use_engines(engine_states)
        for info in infos:
            if id(info.param) in with_views:
                self.engine_state_of[info].bind_with_views(info)
            else:
                self._bind(info)
        self.buffers.find(self.model, infos)
        self.buffer_sync.engines = [each.engine for each in engine_states]
        self._hook_engines(units, trains=True)
        self.backward.syncs = syncs
        if old_masters and self.masters:
            self.masters.take_links(old_masters)
        if old_units and self.units:
            old_units.successor = self.units

    # What the rest of the package uses.

    def next_batch(self, has_batch: bool) -> bool:
        """Tells the engines whether this rank has a batch, and returns whether any has."""
        self.has_batch = has_batch
        # A list, and not a generator, so that every engine is asked.
        return all([each.engine.next_batch(has_batch) for each in self.engine_states])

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
            engine_state.wait_for_readers()
            engine_state.adopt_edits()
        for driver in self.drivers:
            driver.commit_state()

    def _await_load(self, why: str) -> None:
        if self._load_guard is None:
            refuse = functools.partial(_refuse_to_run, why)
            self._load_guard = self.model.register_forward_pre_hook(refuse)

    def forget_gradients(self) -> None:
        """Follows a load, in which the engines have dropped theirs."""
        for engine_state in self.engine_states:
            engine_state.grads.forget_sums()
            engine_state.grads.zero_grad(set_to_none=True)

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        """The scope of a load. If that fails, ranks may differ, so the model refuses to run."""
        self._await_load(
            "a load has stopped midway: load a whole checkpoint before using the model"
        )
        try:
            yield
        finally:
            self.note_weights()
        assert self._load_guard is not None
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
        self._unhook_engines()
        for each in (self.untrained, self._caster, self.regrouper):
            if each is not None:
                each.remove()
        for module in self._recurrent:
            del vars(module)["flatten_parameters"]
        for engine_state in self.engine_states:
            engine_state.grads.detach()
            engine_state.release_params()
        for info, values in wholes.items():
            info.param.grad = None
            rebind(info.param, values)
        for buffer in self.buffers.all():
            buffer.data = buffer.data.to("cpu", self.buffers.dtypes.get(id(buffer), buffer.dtype))
        for driver in self.drivers:
            driver.detach("the model of this optimizer is no longer sharded")
        del vars(self.model)["_shardwise"], vars(self.model)["no_sync"]


def choose_rule(optimizer: Optimizer, options: Options) -> RuleChoice:
    if settings := fused_settings(optimizer):
        return settings, lambda owner: FusedRule(owner, optimizer)
    if options.get("state_bits") == 8:
        raise ArgumentError(
            "state_bits=8 is for torch.optim's own AdamW, Adam and SGD, without amsgrad, maximize "
            f"and differentiable. This {type(optimizer).__name__} keeps its state itself."
        )
    make_rule = choose_external_rule(optimizer, options.get("partition"))
    return [_core.external()] * len(optimizer.param_groups), make_rule


def initial_states(optimizer: Optimizer) -> dict[int, dict[str, Any]]:
    """Returns the state that an optimizer already has, by the `id` of each parameter."""
    if isinstance(optimizer, ShardedOptimizer) or isinstance(optimizer.state, StateView):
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
