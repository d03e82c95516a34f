"""The options of `shard`, and the engine's settings for them."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, TypedDict

import torch
from torch import nn

from .. import _core
from ..errors import ArgumentError
from ._connect import Group
from ._optim.external import Partition
from ._shard.unit_choice import UnitPolicy
from ._tensors import TRAINABLE, name_of


class Options(TypedDict, total=False):
    """The keyword options of `shard`, which describes each of them.

    Use this type to annotate a dictionary of options that you pass on as ``**options``.
    """

    preset: str | None
    max_grad_value: float | None
    norm_type: float
    process_group: Group
    shard_ranks: int | None
    compute_device: torch.device | str | int | None
    mixed_precision: bool
    compute_dtype: torch.dtype | None
    buffer_dtype: torch.dtype | None
    reduce_fp16: bool
    reduce_dtype: torch.dtype | None
    move_params_to_cpu: bool | None
    move_grads_to_cpu: bool | None
    bucket_cap_mb: float | None
    grad_order: Sequence[int] | None
    broadcast_buffers: bool
    units: UnitPolicy | None
    min_num_params: int
    reshard_after_forward: bool | Callable[[nn.Module], bool] | None
    disable_reshard_on_root: bool
    prefetch: bool | None
    param_init_fn: Callable[[nn.Module], object] | None
    partition: Partition | None
    weighted: bool
    strict: bool
    poison: bool
    max_skips: int | None
    min_loss_scale: float | None
    state_bits: int | None
    compress: Literal["int8", "int4"] | None


# The options that `Engine` takes under the same name, with None as their default.
_PASSED_ON = (
    *("preset", "shard_ranks", "grad_order", "prefetch", "max_skips", "min_loss_scale"),
    *("move_params_to_cpu", "move_grads_to_cpu", "state_bits", "compress"),
)


def stage_of(stage: int | None, options: Options) -> int:
    return _preset(options)["stage"] if stage is None else stage


def _preset(options: Options) -> dict[str, int]:
    return _core.preset_settings(options.get("preset") or "zero2")


def check_options(options: Options, max_grad_norm: float | None = None) -> None:
    if unknown := options.keys() - Options.__optional_keys__:
        raise TypeError(f"shard() has no option {min(unknown)!r}")
    limits = {"max_grad_norm": max_grad_norm, "max_grad_value": options.get("max_grad_value")}
    for name, limit in limits.items():
        if limit is not None and not limit > 0:
            raise ArgumentError(f"{name} must be above 0, or None, but is {limit}")
    for name in ("compute_dtype", "buffer_dtype", "reduce_dtype"):
        if options.get(name) not in (None, *TRAINABLE):
            raise ArgumentError(f"{name} must be float32, bfloat16 or float16")
    if (bits := options.get("state_bits")) not in (None, 8, 32) or isinstance(bits, float):
        raise ArgumentError(f"state_bits must be 8 or 32, but is {bits!r}")
    if (codec := options.get("compress")) not in (None, "int8", "int4"):
        raise ArgumentError(f'compress must be "int8", "int4" or None, but is {codec!r}')


def engine_settings(
    options: Options,
    stage: int,
    groups: list[_core.Optimizer] | None,
    units: list[nn.Module],
    root: nn.Module,
    comm: _core.Communicator,
) -> dict[str, Any]:
    """Returns the keywords of `Engine`, for inference if `groups` is None.

    `units` has the module of each of this engine's units, and `root` is the model.
    """
    reshards: Any = options.get("reshard_after_forward")
    if stage == 3:
        policy = bool(_preset(options)["reshard_after_forward"]) if reshards is None else reshards
        keeps_root = options.get("disable_reshard_on_root", True)
        reshards = [
            bool(policy(unit) if callable(policy) else policy) and not (keeps_root and unit is root)
            for unit in units
        ]
    wire = options.get("reduce_dtype") or (torch.float16 if options.get("reduce_fp16") else None)
    megabytes = options.get("bucket_cap_mb")
    if megabytes is None and comm.device == "cpu":
        # There a reduction costs little to start, and several buckets are in flight. A link between
        # machines is the slowest part of a step, so it gets its first bucket sooner still.
        megabytes = 4 if comm.interface is None else 2
    settings: dict[str, Any] = {name: options.get(name) for name in _PASSED_ON}
    settings.update({name: options.get(name, False) for name in ("weighted", "strict", "poison")})
    settings.update(
        stage=stage,
        groups=groups,
        inference=groups is None,
        norm_type=float(options.get("norm_type", 2)),
        wire_dtype=wire and name_of(wire),
        bucket_bytes=None if megabytes is None else max(1, int(megabytes * 2**20)),
        reshard_after_forward=reshards,
        trusts_writes=True,  # `MasterHooks` and `gather_scope` write there on purpose.
    )
    if stage == 0 and groups is None:  # The program may have asked for stage 1 or 2.
        settings.update(shard_ranks=None)
    if groups is None:
        settings.update(move_params_to_cpu=False, move_grads_to_cpu=False)
    return settings
