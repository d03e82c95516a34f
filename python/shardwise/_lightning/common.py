"""What the strategies for the Trainer and for Fabric share: options, names and checkpoints."""

import io
import os
from datetime import timedelta
from typing import Any, Literal, Unpack

import torch

from .. import _core
from ..errors import ArgumentError
from ..torch import Options
from ..torch._objects import from_bytes, to_bytes
from ..torch._options import check_options, stage_of


class Settings:
    """The first base of a strategy. Its `DDPStrategy` follows."""

    def __init__(
        self,
        stage: int | None = None,
        *,
        max_grad_norm: float | None = None,
        start_method: Literal["popen", "spawn", "fork"] = "popen",
        process_group_backend: str = "shardwise",
        timeout: timedelta = timedelta(minutes=30),
        sharded_checkpoints: bool = False,
        **options: Unpack[Options],
    ) -> None:
        """It takes the options of `shardwise.torch.shard`, and some of ``DDPStrategy``'s.

        Args:
            stage: 0 shards nothing, 1 the optimizer state, 2 the gradients too, and 3 the weights
                too. The default is the stage of the option ``preset``, or else 2.
            max_grad_norm: Each step clips the norm of an optimizer's gradients to this limit. By
                default only the clipping that you set in Lightning applies.
            start_method: How the ranks start, unless a launcher has started them. "popen", the
                default, runs the script again for each rank. "spawn" and "fork" start them from
                this process.
            process_group_backend: The backend of `torch.distributed` for Lightning's own
                collectives. The default is "shardwise".
            timeout: How long a collective waits for the other ranks. With the default of 30
                minutes, ``SHARDWISE_TIMEOUT`` holds if it is set.
            sharded_checkpoints: If True, a checkpoint is a folder to which each rank writes its own
                part. If False, the default, it is Lightning's ordinary file, for which rank 0 needs
                memory for the whole state. The strategy loads either kind.
            **options: The keyword options of `shardwise.torch.shard`.
        """
        check_options(options, max_grad_norm)
        super().__init__(  # type: ignore[call-arg]
            process_group_backend=process_group_backend, timeout=timeout, start_method=start_method
        )
        self.stage = stage_of(stage, options)
        self._max_grad_norm = max_grad_norm
        self._saves_shards = sharded_checkpoints
        self._options = options

    @classmethod
    def register_strategies(cls, strategy_registry: Any) -> None:
        """Registers "shardwise" and the presets' names. Importing the module has done that.

        Args:
            strategy_registry: The registry of the Trainer's or of Fabric's strategies.
        """
        presets = {f"_{name}": (name, text) for name, text in _core.presets().items()}
        for middle, (preset, text) in {"": (None, "ZeRO stage 2"), **presets}.items():
            for end, start_method in ("", "popen"), ("_spawn", "spawn"), ("_fork", "fork"):
                strategy_registry.register(
                    f"shardwise{middle}{end}",
                    cls,
                    description=f"Shardwise: {text}",
                    override=True,
                    preset=preset,
                    start_method=start_method,
                )


def pack(contents: dict[str, Any]) -> dict[str, bytes]:
    """Returns the `extra` of a sharded checkpoint, for all that no engine has.

    It is pickled apart, since Lightning's checkpoints may have objects of any class.
    """
    return {"lightning": to_bytes(contents)}


def unpack(folder: str | os.PathLike[str], weights_only: bool | None) -> dict[str, Any]:
    """Reads what `pack` was given, under the rules of `torch.load`."""
    with _core.Checkpoint(folder) as checkpoint:
        blob = checkpoint.blob("torch")
    extra = from_bytes(blob).get("extra") if blob else None
    if not isinstance(extra, dict) or "lightning" not in extra:
        raise ArgumentError(f"{folder} is not a checkpoint of Lightning's")
    file = io.BytesIO(extra["lightning"])
    return dict(torch.load(file, map_location="cpu", weights_only=weights_only))
