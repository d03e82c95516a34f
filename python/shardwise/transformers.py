"""Sharded training with Hugging Face Transformers: `shard` for a Trainer, and very large models.

`from_pretrained` and `from_config` make a model that takes no memory until it is sharded.
`docs/transformers.md` is the guide to this module.
"""

import functools
import os
from collections.abc import Sequence
from typing import Any, TypeVar, Unpack

import torch
from torch import nn
from transformers import Trainer, TrainerCallback

from ._identity.settings import first_settings
from ._trainer import ShardedTrainer, sharded_class
from ._trainer_snapshots import SnapshottingTrainer
from .accelerate import convert
from .errors import ArgumentError, OrderError
from .torch import Options
from .torch._frameworks import find_sharding, for_inference, is_on_meta, shard_in_place
from .torch._huggingface import compat
from .torch._huggingface.deferred import defer_weights
from .torch._huggingface.files import HubOptions, Source
from .torch._huggingface.published import PublishedWeights, listed
from .torch._shard.meta import ignore_moves
from .torch._sharding import sharding_of

__all__ = ["from_config", "from_pretrained", "shard"]

T = TypeVar("T", bound=Trainer)


def from_pretrained(
    model_class: Any, name: str | os.PathLike[str], *, strict: bool = True, **kwargs: Any
) -> Any:
    """Makes a pretrained model without reading its weights, so that each rank reads only its part.

    The model is built on the meta device, and its weights are read when it is sharded. Until then
    you may move it, copy it or add adapters, and a parameter whose values you use is read whole.
    The files must stay as they are meanwhile. The call needs no other rank.

    Example:
        >>> model = shardwise.transformers.from_pretrained(AutoModelForCausalLM, name)
        >>> optimizer = torch.optim.AdamW(model.parameters())
        >>> model, optimizer = shardwise.torch.shard(model, optimizer, stage=3)

    Args:
        model_class: A model class of Transformers, such as ``AutoModelForCausalLM``.
        name: The model's name on the Hub, or its folder.
        strict: If True, the default, a weight that the files lack is an error. If False it is
            initialized, as a new head must be.
        **kwargs: The keywords of the class's own ``from_pretrained``, such as ``dtype`` and
            ``revision``. Those that need whole weights are refused: ``device_map``,
            ``quantization_config``, ``gguf_file``, ``state_dict`` and ``use_kernels``.

    Returns:
        The model, on the meta device.

    Raises:
        shardwise.ArgumentError: The files do not fit the model, or are those of a quantized model
            or an adapter, or a keyword is refused.
    """
    for keyword in ("device_map", "quantization_config", "gguf_file", "state_dict", "use_kernels"):
        if kwargs.get(keyword) not in (None, False):
            raise ArgumentError(
                f"{keyword} needs the model's own from_pretrained, and whole weights"
            )
    options: Any = {key: kwargs[key] for key in HubOptions.__optional_keys__ & kwargs.keys()}
    model = model_class.from_pretrained(
        name, **{**kwargs, "device_map": "meta", "use_kernels": False}
    )
    if getattr(model, "hf_quantizer", None) or hasattr(model, "peft_config"):
        raise ArgumentError(
            f"{name} is quantized or an adapter, so it needs the model's own from_pretrained"
        )
    model.tie_weights()  # On the meta device it leaves two stored copies untied.
    place = os.path.abspath(name) if os.path.exists(name) else os.fspath(name)
    weights = PublishedWeights(model, Source(name=place, options=options))
    if strict and weights.missing:
        raise ArgumentError(
            f"{name} does not fit a {type(model).__name__}. To initialize these weights, pass "
            f"strict=False. {listed('missing', weights.missing)[0]}"
        )
    defer_weights(model, weights)
    return model


def from_config(model_class: Any, config: Any, **kwargs: Any) -> Any:
    """Makes a new model on the meta device, which is initialized unit by unit when it is sharded.

    Until then the model may take LoRA adapters, but no other kind of PEFT adapter. A write or a
    load does nothing on the meta device, so load trained weights after sharding. The call needs no
    other rank.

    Args:
        model_class: A model class of Transformers, such as ``AutoModelForCausalLM``.
        config: The model's configuration.
        **kwargs: The keywords of the class's own ``from_config``, or else of its constructor.

    Returns:
        The model, which stays on the meta device even if it is moved.
    """
    with torch.device("meta"):
        model = getattr(model_class, "from_config", model_class)(config, **kwargs)
    ignore_moves(model)
    return model


class _ReshardReference(TrainerCallback):
    """Takes what TRL's `sync_ref_model` has written to a reference model into its shards."""

    def __init__(self, reference: nn.Module) -> None:
        self._reference = reference

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        sharding_of(self._reference).prepare()


def _shard_reference(trainer: Any, reference: nn.Module, options: Options) -> None:
    options = {"compute_device": trainer.args.device, **for_inference(options)}
    units = options.get("units")
    if isinstance(units, Sequence | nn.ModuleList):  # Its modules are the trained model's.
        options["units"] = [each if isinstance(each, type) else type(each) for each in units]
    shard_in_place(reference, [], 3, None, options)
    if getattr(trainer.args, "sync_ref_model", False):
        trainer.add_callback(_ReshardReference(reference))


def _snapshot_attributes(folder: Any, steps: Any, is_strict: bool) -> dict[str, Any]:
    """Checks the options for snapshots, and returns them as a `SnapshottingTrainer` has them."""
    if folder is None:
        if steps is not None:
            raise ArgumentError(
                "snapshot_steps needs snapshot_folder, a folder for this training's snapshots alone"
            )
        return {}
    if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
        raise ArgumentError(f"snapshot_folder must be a path, but is {folder!r}")
    if steps is not None and (not isinstance(steps, int) or steps < 1):
        raise ArgumentError(f"snapshot_steps must be at least 1, or None, but is {steps!r}")
    compat.require_members("transformers", Trainer, compat.SNAPSHOT_METHODS)
    return {
        "snapshot_folder": os.path.abspath(folder),
        "snapshot_steps": steps or 1,
        "strict_resume": is_strict,
    }


def shard(
    trainer: T,
    stage: int | None = None,
    max_grad_norm: float | None = None,
    *,
    snapshot_folder: str | os.PathLike[str] | None = None,
    snapshot_steps: int | None = None,
    strict_resume: bool = True,
    **options: Unpack[Options],
) -> T:
    """Makes a `Trainer` shard its model and optimizer, in place of DDP. Every rank must call it.

    The training arguments keep their meaning. A trainer's ``ref_model``, as in TRL, is sharded for
    inference at stage 3, whatever the trained model's stage is.

    Example:
        >>> trainer = Trainer(model, training_arguments, train_dataset=dataset)
        >>> trainer = shardwise.transformers.shard(trainer, stage=3)
        >>> result = trainer.train()

    Args:
        trainer: An instance of ``Trainer`` or of any subclass, such as TRL's ``SFTTrainer``. It is
            changed in place.
        stage: 0 shards nothing, 1 the optimizer state, 2 the gradients too, and 3 the weights
            too. The default is the stage of the option ``preset``, or else 2.
        max_grad_norm: A limit on the gradients' norm, besides that of the training arguments, which
            holds as usual. By default there is no second limit.
        snapshot_folder: Turns snapshots on (see `shardwise.torch.snapshot`), and names the folder
            that they are written to if the job ends early. ``train()`` goes on from the latest
            snapshot for that folder, so each training needs its own. If a rank gets SIGTERM,
            SIGUSR1 or SIGUSR2, all ranks take a snapshot and exit with status 143. By default no
            snapshots are taken.
        snapshot_steps: The number of steps from one snapshot to the next. The default is 1.
        strict_resume: If True, the default, it is an error if the snapshot is seen to be of other
            settings, data or source files. If False the differences are only logged.
        **options: The keyword options of `shardwise.torch.shard`. Here ``compute_device`` defaults
            to the trainer's device, and ``bucket_cap_mb`` to ``ddp_bucket_cap_mb`` if that is set.

    Returns:
        The trainer itself.

    Raises:
        shardwise.ArgumentError: An option is invalid, the training arguments have ``fsdp`` or
            ``deepspeed``, or this process would use several GPUs.
        shardwise.OrderError: The trainer is sharded already.
    """
    if not isinstance(trainer, Trainer):
        raise ArgumentError(f"shard() takes an instance of Trainer, but has got {trainer!r:.80}")
    if isinstance(trainer, ShardedTrainer):
        raise OrderError("this trainer is sharded already")
    args: Any = trainer.args
    for name in ("fsdp", "deepspeed"):
        if getattr(args, name):
            raise ArgumentError(
                f"the training argument {name} conflicts with Shardwise, which shards the model "
                "itself: remove it"
            )
    if args.n_gpu > 1:
        raise ArgumentError(
            f"this process would use {args.n_gpu} GPUs. Start one process for each, with torchrun, "
            "accelerate launch or shardwise run."
        )
    snapshots = _snapshot_attributes(snapshot_folder, snapshot_steps, strict_resume)
    kind = sharded_class(type(trainer), SnapshottingTrainer if snapshots else ShardedTrainer)
    if args.ddp_bucket_cap_mb is not None:
        options.setdefault("bucket_cap_mb", args.ddp_bucket_cap_mb)
    accumulation = args.accelerator_config.gradient_accumulation_kwargs or {}
    convert_accelerator = functools.partial(
        convert,
        stage=stage,
        max_grad_norm=max_grad_norm,
        options=options,
        keeps_sync_setting="sync_each_batch" in accumulation,
    )
    convert_accelerator(trainer.accelerator)
    trainer.__class__ = kind
    assert isinstance(trainer, ShardedTrainer)
    trainer._convert_accelerator = convert_accelerator
    if snapshots:
        vars(trainer).update(snapshots, _first_settings=first_settings(trainer, max_grad_norm))

    reference = getattr(trainer, "ref_model", None)
    if isinstance(reference, nn.Module) and find_sharding(reference) is None:
        _shard_reference(
            trainer, trainer.accelerator.unwrap_model(reference, keep_torch_compile=False), options
        )
    if is_on_meta(trainer.model):  # The program may go on to load its weights.
        trainer.shard_now()
    return trainer
