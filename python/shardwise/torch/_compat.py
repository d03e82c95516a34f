"""Every private name of PyTorch's that the package uses, and what differs between its releases.

They are looked up on import, so a release that lacks one gives an error that names it.
"""

import contextlib
import ctypes
import functools
import pkgutil
import sys
import types
import weakref
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from ..errors import UnavailableError

K = TypeVar("K", bound=type)
F = TypeVar("F", bound=Callable[..., Any])

_missing: list[str] = []


def _optional(path: str) -> Any:
    try:
        return pkgutil.resolve_name(path)
    except (AttributeError, ImportError):
        return None


def _needed(path: str) -> Any:
    """Looks up "module:dotted.name". If it is missing, the end of this file raises."""
    found = _optional(path)
    if found is None:
        _missing.append(path.replace(":", "."))
    return found


def _needed_member(instance: object, name: str) -> str:
    if not hasattr(instance, name):
        _missing.append(f"{type(instance).__name__}.{name}")
    return name


def _callers() -> Iterator[types.FrameType]:
    frame = sys._getframe().f_back
    while frame is not None:
        yield frame
        frame = frame.f_back


# Containers of tensors.

tree_leaves = _needed("torch.utils._pytree:tree_leaves")
tree_map_only = _needed("torch.utils._pytree:tree_map_only")

# Autograd.

current_graph_task = _needed("torch:_C._current_graph_task_id")
current_node = _needed("torch:_C._current_autograd_node")
# Autograd numbers its nodes as it makes them.
next_node_number = _needed("torch:_C._autograd._get_sequence_nr")
# Whether the running pass accumulates into parameters, which `autograd.grad` does not.
is_accumulating = _needed("torch.autograd:_is_checkpoint_valid")
call_after_graph_task = _needed("torch.autograd:Variable._execution_engine.queue_callback")
_needed("torch:_C._functions.AccumulateGrad._sequence_nr")


def node_number(node: Any) -> int:
    return cast(int, node._sequence_nr())


_needed("torch.autograd:_engine_run_backward")


@functools.cache
def watch_backward(before: Callable[[list[Any]], None]) -> None:
    """From now on each run of autograd first shows `before` the nodes that it starts from."""
    module: Any = torch.autograd
    run = module._engine_run_backward

    @functools.wraps(run)
    def watched(outputs: Any, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            before([each.grad_fn if isinstance(each, Tensor) else each.node for each in outputs])
        return run(outputs, *args, **kwargs)

    module._engine_run_backward = watched


_is_profiling = _needed("torch.autograd:_profiler_enabled")


def profiled(name: str) -> contextlib.AbstractContextManager[object]:
    """A scope that `torch.profiler` shows by name, and that costs nearly nothing without it."""
    if _is_profiling():
        return torch.profiler.record_function(f"shardwise::{name}")
    return contextlib.nullcontext()


# Tensors and their subclasses.

TorchDispatchMode = _needed("torch.utils._python_dispatch:TorchDispatchMode")
without_torch_function = _needed("torch:_C.DisableTorchFunction")
without_subclass_function = _needed("torch:_C.DisableTorchFunctionSubclass")
no_torch_function = _needed("torch:_C._disabled_torch_function_impl")
make_subclass = _needed("torch:Tensor._make_subclass")
make_wrapper_subclass = _needed("torch:Tensor._make_wrapper_subclass")
_has_storage = _needed("torch:_C._has_storage")
parse_to_arguments = _needed("torch:_C._nn._parse_to")
data_property = _needed("torch:_C.TensorBase.data")
# How many owners a tensor has in C++, of which its Python object is one.
count_owners = _needed("torch:Tensor._use_count")
_needed("torch:Tensor._version")
_needed("torch:Tensor._base")
# `Module.to` asks this of every parameter.
SHALLOW_COPY_QUERY = _needed_member(torch, "_has_compatible_shallow_copy_type")


def version_of(tensor: Tensor) -> int:
    return tensor._version


def base_of(tensor: Tensor) -> Tensor | None:
    return tensor._base


def written_arguments(op: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """Returns the arguments that an operator of the dispatcher writes to."""
    names = [argument.name for argument in op._schema.arguments]
    given = dict(zip(names, args, strict=False)) | kwargs
    written = [
        each for each in op._schema.arguments if each.alias_info and each.alias_info.is_write
    ]
    return cast(list[Any], tree_leaves([given.get(argument.name) for argument in written]))


# Operations on lists of tensors.

foreach_zero_ = _needed("torch:ops.aten._foreach_zero_")
foreach_norm = _needed("torch:ops.aten._foreach_norm")
foreach_mul_ = _needed("torch:ops.aten._foreach_mul_")
foreach_div_ = _needed("torch:ops.aten._foreach_div_")
foreach_clamp_min_ = _needed("torch:ops.aten._foreach_clamp_min_")
foreach_clamp_max_ = _needed("torch:ops.aten._foreach_clamp_max_")
foreach_copy_ = _needed("torch:ops.aten._foreach_copy_")
foreach_unscale_ = _needed("torch:ops.aten._amp_foreach_non_finite_check_and_unscale_")
_foreach_types = _needed("torch.utils._foreach_utils:_foreach_supported_types")


def supports_foreach(kind: K) -> K:
    """Has PyTorch's clipping functions pass tensors of this class in lists, and not one by one."""
    _foreach_types.append(kind)
    return kind


_needed("torch.nn.utils.clip_grad:_group_tensors_by_device_and_dtype")


@functools.cache
def watch_clipping(check: Callable[[list[Tensor]], None]) -> None:
    """From now on PyTorch's clipping functions first show `check` the gradients that they take."""
    module: Any = torch.nn.utils.clip_grad
    group = module._group_tensors_by_device_and_dtype

    def checked(lists: Any, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            check(lists[0])
        return group(lists, *args, **kwargs)

    module._group_tensors_by_device_and_dtype = checked


def clipping_limit() -> float | None:
    """Returns the limit of PyTorch's clipping function that has led to this call, if one has."""
    for frame in _callers():
        if frame.f_globals is vars(torch.nn.utils.clip_grad):
            for name in {"max_norm", "clip_value"}.intersection(frame.f_locals):
                return float(frame.f_locals[name])
    return None


# Modules and optimizers.

for _name in ("_parameters", "_buffers", "_modules"):
    _needed_member(nn.Module(), _name)


_needed("torch.nn:Module._save_to_state_dict")


def is_making_state_dict() -> bool:
    """Whether a module's putting its own tensors in a state dict has led to this call."""
    return any(frame.f_code.co_name == "_save_to_state_dict" for frame in _callers())


# These load adapters in PEFT and Transformers, and use only a state dict's names, shapes and types.
_NAME_LISTERS = {"_remap_adapter_state_dict_for_load", "convert_and_load_state_dict_in_model"}


def is_listing_names() -> bool:
    """Whether a state dict is being made for a caller that is known to read none of its values."""
    names = [frame.f_code.co_name for frame in _callers()]
    return "_save_to_state_dict" in names and not _NAME_LISTERS.isdisjoint(names)


def is_converting_module() -> bool:
    """Whether `Module.to` or its like has led to this call."""
    return any(frame.f_code is convert_tensors.__code__ for frame in _callers())


def parameter_table(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def set_parameter_table(module: nn.Module, table: dict[str, Any]) -> None:
    module._parameters = table


def buffer_table(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def child_table(module: nn.Module) -> dict[str, Any]:
    return module._modules


# The method through which `Module.to` and its like convert a module's tensors.
CONVERT_TENSORS = "_apply"
convert_tensors = _needed(f"torch.nn:Module.{CONVERT_TENSORS}")


def uncompiled_module(module: nn.Module) -> nn.Module:
    """Returns the module that `torch.compile` has wrapped, or else the module itself."""
    return getattr(module, "_orig_mod", module)


def swap_step_hooks(one: Optimizer, other: Optimizer) -> None:
    for name in ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks"):
        first, second = getattr(one, name), getattr(other, name)
        setattr(one, name, second)
        setattr(other, name, first)


def schedulers_marks(optimizer: Optimizer) -> dict[str, Any]:
    """Returns what a scheduler has put in an optimizer's `__dict__`, fit for another class."""
    marks = {key: vars(optimizer)[key] for key in vars(optimizer).keys() & {"step", "_opt_called"}}
    if hasattr(marks.get("step"), "_wrapped_by_lr_sched"):  # It calls the present class's method.
        reference = weakref.ref(optimizer)

        def step(*args: Any, **kwargs: Any) -> Any:
            alive = cast(Optimizer, reference())
            note_step(alive)
            return type(alive).step(alive, *args, **kwargs)

        vars(step)["_wrapped_by_lr_sched"] = True
        marks["step"] = step
    return marks


def note_step(optimizer: Optimizer) -> None:
    """Keeps a scheduler from warning that the optimizer has not been stepped."""
    vars(optimizer)["_opt_called"] = True


_needed("torch.amp:GradScaler._unscale_grads_")


class GradScalerBase(torch.amp.GradScaler):
    """A scaler whose subclass may take the unscaling of some optimizers over."""

    def _unscale_in_update(self, optimizer: Optimizer, scale: Tensor) -> Tensor | None:
        """Returns 1 if a gradient is inf or NaN and else 0, or None to have PyTorch unscale."""
        raise NotImplementedError

    def _takes_fp16(self, optimizer: Optimizer) -> bool:
        raise NotImplementedError

    def _unscale_grads_(
        self, optimizer: Optimizer, inv_scale: Tensor, found_inf: Tensor, allow_fp16: bool
    ) -> dict[torch.device, Tensor]:
        assert self._scale is not None
        overflow = self._unscale_in_update(optimizer, self._scale)
        if overflow is not None:
            return {overflow.device: overflow}
        allow_fp16 |= self._takes_fp16(optimizer)
        return super()._unscale_grads_(optimizer, inv_scale, found_inf, allow_fp16)


# torch.compile.

_disable_dynamo = _needed("torch:_disable_dynamo")
_frame_strategy = _needed("torch:_C._dynamo.eval_frame._FrameExecStrategy")
_skip_frame = _needed("torch:_C._dynamo.eval_frame._FrameAction.SKIP")
_set_frame_strategy = _needed("torch:_C._dynamo.eval_frame.set_code_exec_strategy")


def uncompiled_function(function: F) -> F:
    return cast(F, _disable_dynamo(function))


def may_break_graph() -> bool:
    """Returns False while torch.compile traces with `fullgraph`. Dynamo runs it untraced."""
    tracing = sys.modules.get("torch._dynamo.symbolic_convert")
    tracer = getattr(getattr(tracing, "tls", None), "current_tx", None)
    return not getattr(tracer, "one_graph", False) and not torch.compiler.is_exporting()


vars(may_break_graph)["_dynamo_marked_constant"] = True


def uncompiled_class(kind: K) -> K:
    """Keeps torch.compile out of a class's methods, without the slow import of Dynamo."""
    for method in vars(kind).values():
        if isinstance(method, types.FunctionType):
            _set_frame_strategy(method.__code__, _frame_strategy(_skip_frame, _skip_frame))
    return kind


# Process groups.

store_of = _needed("torch.distributed.distributed_c10d:_get_process_group_store")
_needed("torch.distributed.distributed_c10d:_world.pg_map")


def is_registered(group: dist.ProcessGroup) -> bool:
    return group in dist.distributed_c10d._world.pg_map


_needed("torch.distributed:ProcessGroup._get_sequence_number_for_group")


def collective_count(group: Any) -> int:
    """Returns how many collectives this rank has begun on a group, or 0 if that is unknown."""
    if hasattr(group, "collective_count"):
        return int(group.collective_count)
    with contextlib.suppress(RuntimeError):
        return int(group._get_sequence_number_for_group())
    return 0


def chosen_timeout(group: Any) -> float | None:
    """Returns the timeout of a group of one of PyTorch's backends, or None if it is the default."""
    for device in group._device_types:
        backend = group._get_backend(device)
        timeout = getattr(getattr(backend, "options", None), "_timeout", None)
        is_nccl = "NCCL" in type(backend).__name__
        default = timedelta(minutes=10) if is_nccl else dist.default_pg_timeout
        if timeout not in (None, default):
            return cast(timedelta, timeout).total_seconds()
    return None


# Data loaders.

_LoaderWithWorkers = _needed("torch.utils.data.dataloader:_MultiProcessingDataLoaderIter")
_needed("torch.utils.data.dataloader:_MultiProcessingDataLoaderIter._try_put_index")


class LoaderProgress:
    """Counts the batches of a DataLoader that has workers, and so draws indices in advance.

    It outlasts the loader's iterator, and does not keep that alive.
    """

    def __init__(self, iterator: object) -> None:
        self._members = vars(iterator)

    @classmethod
    def of_caller(cls) -> "LoaderProgress | None":
        """Returns the progress of the loader that is calling a sampler now, if it has workers."""
        for frame in _callers():
            is_drawing = frame.f_code.co_name == "_try_put_index"
            if is_drawing and isinstance(frame.f_locals["self"], _LoaderWithWorkers):
                return cls(frame.f_locals["self"])
        return None

    @property
    def batches_drawn(self) -> int:
        return cast(int, self._members["_send_idx"])

    @property
    def batches_given(self) -> int:
        return cast(int, self._members["_num_yielded"])

    @property
    def is_in_order(self) -> bool:
        return cast(bool, self._members["_in_order"])


# Storages, whose memory comes and goes at stage 3.

_needed("torch:UntypedStorage._cdata")
_storage_at = _needed("torch:_C._construct_storage_from_data_pointer")
_set_access_error = _optional("torch:_C._set_storage_data_ptr_access_error_msg")
_clear_access_error = _optional("torch:_C._clear_storage_data_ptr_access_error_msg")
# From 2.12 on a storage can be pointed at the engine's memory.
CAN_SWAP_MEMORY = _optional("torch:UntypedStorage._swap_data_ptr_") is not None


def identity_of(storage: torch.UntypedStorage) -> int:
    """Returns the address of a storage's C++ object, which stays when its memory changes."""
    return cast(int, storage._cdata)


_use_count = _needed("torch:_C._storage_Use_Count")


def count_users(storage: torch.UntypedStorage) -> int:
    """Returns how many tensors have this storage, apart from its Python object."""
    return cast(int, _use_count(identity_of(storage))) - 1


def storage_id(tensor: Tensor) -> int | None:
    """Returns the `identity_of` a tensor's storage, or None if it has none, as a sparse one."""
    with without_subclass_function():
        return identity_of(tensor.untyped_storage()) if _has_storage(tensor) else None


def swap_in_memory(storage: Any, memory: Tensor) -> None:
    """Points a storage, and so all views of it, at `memory`."""
    storage._swap_data_ptr_(memory.untyped_storage())


def swap_out_memory(storage: Any) -> None:
    """Points a storage at nothing. It keeps its size."""
    storage._swap_data_ptr_(_storage_at(0, storage.device, storage.nbytes()))


class _StorageHead(ctypes.Structure):
    """The start of c10::StorageImpl in the releases that have no `_clear_access_error`."""

    _fields_ = (
        ("counts_and_data", ctypes.c_void_p * 6),
        ("size", ctypes.c_int64),
        ("other_flags", ctypes.c_bool * 3),
        ("checks_writes", ctypes.c_bool),
        ("refuses_writes", ctypes.c_bool),
        ("refuses_access", ctypes.c_bool),
    )


def _head_of(storage: torch.UntypedStorage) -> _StorageHead:
    return _StorageHead.from_address(identity_of(storage))


@functools.cache
def require_access_errors() -> None:
    """Raises unless `forbid_access` will work. It checks `_StorageHead` without writing to it."""
    if _clear_access_error is not None:
        return
    refuse_writes = _optional("torch:_C._set_throw_on_mutable_data_ptr")
    probe = torch.empty(123, dtype=torch.uint8, device="cpu")
    head = _head_of(probe.untyped_storage())
    before = (head.size, head.checks_writes, head.refuses_writes, head.refuses_access)
    if refuse_writes is not None and before == (123, False, False, False):
        refuse_writes(probe)
        if (head.checks_writes, head.refuses_writes, head.refuses_access) == (True, True, False):
            return
    raise _unavailable(["torch._C._clear_storage_data_ptr_access_error_msg"], "stage 3")


def forbid_access(storage: torch.UntypedStorage, message: str) -> None:
    """Makes any use of the storage's memory an error, where it would be a crash or a wrong value.

    Every release has that switch. But before 2.14 a build without CUDA has no function to turn it
    on, and in 2.9 to 2.11 no build has one to turn it off. There the flag itself is written.
    """
    if _set_access_error is not None:
        _set_access_error(identity_of(storage), message)
    else:
        head = _head_of(storage)
        head.checks_writes = head.refuses_access = True


def allow_access(storage: torch.UntypedStorage) -> None:
    """Undoes `forbid_access`."""
    if _clear_access_error is not None:
        _clear_access_error(identity_of(storage))
    else:
        _head_of(storage).refuses_access = False


def _unavailable(names: list[str], user: str) -> UnavailableError:
    return UnavailableError(
        f"PyTorch {torch.__version__} lacks {', '.join(names)}, which {user} needs. Shardwise has "
        "been tested with PyTorch 2.9 to 2.16: install one of those, or a later Shardwise."
    )


if _missing:
    raise _unavailable(_missing, "shardwise.torch")
