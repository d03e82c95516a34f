"""The methods of Transformers' `Trainer` that differ for a sharded model: saving and loading.

The accelerator does the sharding. A checkpoint keeps Trainer's own weight files, so
`from_pretrained` opens it, and the optimizer's state is a sharded checkpoint in a folder beside
them. Adapters are small, and would be there twice, so their state goes into Trainer's own file.
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import Trainer
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from ._trainer_data import share_samples_once
from .errors import ArgumentError
from .torch import load, save
from .torch._checkpoint import prepared
from .torch._frameworks import find_sharding
from .torch._huggingface import compat
from .torch._sharding import sharding_of

# With "optimizer" in its name, a plain Trainer fails on it, and does not resume without the state.
_SHARDED_STATE = "sharded_optimizer"
_FROZEN_CHECKSUM = "frozen_checksum.json"


def _has_whole_weights(checkpoint: str) -> bool:
    """Whether it has more than adapters, in files of which each rank can read its part."""
    names = (SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME)
    return any(Path(checkpoint, name).is_file() for name in names)


class ShardedTrainer(Trainer):
    """It goes between `Trainer` and a subclass, so that the subclass's own overrides stay first."""

    model: Any
    optimizer: Any
    lr_scheduler: Any
    # Makes an accelerator shard, with the options that `shard` was given.
    _convert_accelerator: Callable[[Any], object]

    def create_accelerator_and_postprocess(self) -> None:
        """Trainer makes a new accelerator for each trial of `hyperparameter_search`."""
        super().create_accelerator_and_postprocess()
        self._convert_accelerator(self.accelerator)

    def shard_now(self) -> None:
        """Shards the model, which otherwise waits until training or evaluation begins."""
        if find_sharding(self.model) is None:
            trains = self.is_in_train or self.train_dataset is not None
            if trains:
                self.create_optimizer()
            self.accelerator._shard([self.model], [self.optimizer] if trains else [])

    def get_train_dataloader(self) -> Any:
        loader = super().get_train_dataloader()
        share_samples_once(loader)
        return loader

    def _frozen_checksum(self) -> str:
        first = prepared(self.model, None).engine_states[0]
        return f"{first.engine.frozen_checksum(stream=first.stream):016x}"

    def _keeps_state_whole(self) -> bool:
        """Whether Trainer's own file is the better place for the optimizer's state."""
        trained = [info for info in sharding_of(self.model).infos if info.is_trained]
        # Of 16-bit adapters, only a sharded checkpoint has the master weights.
        is_exact = all(info.dtype == torch.float32 for info in trained)
        return self.args.save_on_each_node or (compat.is_peft_model(self.model) and is_exact)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        folder = Path(output_dir)
        self.accelerator.wait_for_everyone()  # Writing the weights may take rank 0 long.
        if self._keeps_state_whole():
            checksum = self._frozen_checksum()
            super()._save_optimizer_and_scheduler(output_dir)
            if self.args.should_save:
                (folder / _FROZEN_CHECKSUM).write_text(json.dumps(checksum))
            return
        save(folder / _SHARDED_STATE, self.model, self.optimizer.optimizer, skip_frozen=True)
        if self.args.should_save:
            torch.save(self.lr_scheduler.state_dict(), folder / SCHEDULER_NAME)
            (folder / OPTIMIZER_NAME).unlink(missing_ok=True)  # An earlier run's would count.

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None:
            return
        folder = Path(checkpoint)
        if (folder / _SHARDED_STATE).is_dir() and not (folder / OPTIMIZER_NAME).is_file():
            load(folder / _SHARDED_STATE, self.model, self.optimizer.optimizer)
            self.lr_scheduler.load_state_dict(
                torch.load(folder / SCHEDULER_NAME, weights_only=True)
            )
            return
        if (path := folder / _FROZEN_CHECKSUM).is_file():
            if json.loads(path.read_bytes()) != self._frozen_checksum():
                raise ArgumentError(
                    f"{checkpoint} was trained on other frozen weights than this model has. Load "
                    f"the same base model, or delete {path} to resume on this one."
                )
        super()._load_optimizer_and_scheduler(checkpoint)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        if _has_whole_weights(resume_from_checkpoint):
            self.shard_now()
            load(Path(resume_from_checkpoint), self.model)
        else:  # PEFT may replace 16-bit adapters as it loads, so it comes before the optimizer.
            super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_best_model(self) -> None:
        self.accelerator.wait_for_everyone()
        best = self.state.best_model_checkpoint
        if best and _has_whole_weights(best):
            load(Path(best), self.model)
        else:
            super()._load_best_model()

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        if self.accelerator._stage == 3:  # Where NCCL gathers, all must generate equally long.
            compat.generation_options(self).setdefault("synced_gpus", self.args.world_size > 1)
        asked = self.args.fp16_full_eval, self.args.bf16_full_eval
        if self.is_in_train or not any(asked):
            return super().evaluation_loop(*args, **kwargs)
        # Trainer would cast the weights for good, which shards cannot follow.
        self.args.fp16_full_eval = self.args.bf16_full_eval = False
        try:
            with torch.autocast(
                self.args.device.type, torch.float16 if asked[0] else torch.bfloat16
            ):
                return super().evaluation_loop(*args, **kwargs)
        finally:
            self.args.fp16_full_eval, self.args.bf16_full_eval = asked


def sharded_class(kind: type[Trainer], ours: type[ShardedTrainer]) -> type:
    """Returns the class for an instance of `kind`. It keeps the name, which model cards show."""
    compat.require_members("transformers", Trainer, compat.TRAINER_METHODS)
    bases = (ours,) if kind is Trainer else (kind, ours)
    return type(kind.__name__, bases, {"__module__": kind.__module__})
