"""The methods with which a sharded `Trainer` takes snapshots, and goes on from the latest."""

import collections
import dataclasses
import json
import math
import os
import signal
from typing import Any

import torch
from transformers import TrainerState
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_callback import ExportableState

from ._trainer import ShardedTrainer
from ._trainer_data import EpochOrder, Position
from .torch import should_stop, snapshot
from .torch._checkpoint import prepared
from .torch._checkpoint_load import shared_extra
from .torch._generators import generator_states, set_generator_states
from .torch._objects import all_or_none
from .torch._snapshots import find_state, load_state

# Trainer does not push a folder to the Hub if its name starts with an underscore.
_FOLDER = "_snapshots"
# How many trainings this process has begun for each output folder. Each has its own snapshots.
_trainings: collections.Counter[str] = collections.Counter()


@dataclasses.dataclass
class _Resumed:
    """A snapshot that training is going on from."""

    path: str
    extra: dict[str, Any]
    # The random generators as they were loaded, until the first step needs them.
    generators: dict[str, Any] | None = None


class SnapshottingTrainer(ShardedTrainer):
    """Trainer resumes as it would from a checkpoint, and these methods supply what it reads."""

    snapshot_steps: int
    state: Any
    _snapshot_folder: str
    _resumed: _Resumed | None = None
    _order: EpochOrder | None = None
    _position: Position
    # The last step that `_position` has counted.
    _counted_step = 0

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        output = os.path.abspath(self.args.output_dir or ".")
        _trainings[output] += 1
        self._snapshot_folder = os.path.join(output, _FOLDER, str(_trainings[output]))
        return super().train(resume_from_checkpoint, *args, **kwargs)

    def _inner_training_loop(self, *args: Any, **kwargs: Any) -> Any:
        self._resumed = self._find_snapshot(kwargs["resume_from_checkpoint"])
        if self._resumed:
            kwargs["resume_from_checkpoint"] = self._snapshot_folder
        return super()._inner_training_loop(*args, **kwargs)

    def _find_snapshot(self, checkpoint: str | None) -> _Resumed | None:
        """Returns the latest snapshot, unless the checkpoint that the program names is later."""
        self.shard_now()
        should_stop(self.model)  # From now on a signal is noted, also in the loader's workers.
        sharding = prepared(self.model, None)
        path = find_state(sharding, self._snapshot_folder)
        if path is None:
            return None
        extra = all_or_none(sharding.comm, lambda: shared_extra(path))
        if checkpoint is not None:
            saved = TrainerState.load_from_json(os.path.join(checkpoint, TRAINER_STATE_NAME))
            if saved.global_step > extra["step"]:
                return None
        return _Resumed(path, extra)

    def _steps_left(self, loader: Any) -> int:
        """Returns the steps that the loader has for the rest of the position's epoch."""
        steps = math.ceil(len(loader) / self.args.gradient_accumulation_steps)
        return max(0, steps - self._position.steps)

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        """On other ranks an epoch has other steps, which moves the last step or the last epoch."""
        values = list(super().set_initial_training_values(args, dataloader))
        accumulation = args.gradient_accumulation_steps
        self._order = None if args.ignore_data_skip else EpochOrder.of(dataloader, accumulation)
        if self._resumed is None or self._order is None:
            return tuple(values)
        self._position = Position(**self._resumed.extra["position"])
        self._order.adapt(self._position)
        with self._order.starting_at(self._position):
            epoch_end = self._resumed.extra["step"] + self._steps_left(dataloader)
        epoch_steps: Any = values[1]
        shift = epoch_end - (self._position.epoch + 1) * epoch_steps
        if args.max_steps > 0:
            values[0] = math.ceil((args.max_steps - shift) / epoch_steps)
        else:
            values[-1] += shift
        return tuple(values)

    def _stateful_callbacks(self) -> list[Any]:
        return [
            each for each in self.callback_handler.callbacks if isinstance(each, ExportableState)
        ]

    def _init_training_state(
        self, max_steps: int, epoch_steps: int, epochs: int, checkpoint: Any, trial: Any
    ) -> Any:
        place = super()._init_training_state(max_steps, epoch_steps, epochs, checkpoint, trial)
        if self._resumed:
            extra = self._resumed.extra
            vars(self.state).update(json.loads(extra["state"]))
            self.state.compute_steps(self.args, max_steps)
            self.state.init_training_references(self, max_steps, epochs, trial)
            for callback, saved in zip(
                self._stateful_callbacks(), extra["callbacks"], strict=False
            ):
                vars(callback).update(json.loads(saved).get("attributes", {}))
            epoch, steps = divmod(self.state.global_step, epoch_steps)
            batches = (
                0 if self.args.ignore_data_skip else steps * self.args.gradient_accumulation_steps
            )
            place = (self._position.epoch if self._order else epoch), batches
        self._counted_step = self.state.global_step
        return place

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if self._resumed is None:
            return super()._load_optimizer_and_scheduler(checkpoint)
        sharding = prepared(self.model, self.optimizer.optimizer)
        extra = load_state(sharding, self._resumed.path, with_optimizers=True)
        self.lr_scheduler.load_state_dict(extra["scheduler"])
        if self.accelerator.scaler is not None and extra["scaler"]:
            self.accelerator.scaler.load_state_dict(extra["scaler"])
        self._resumed.generators = generator_states(self.args.device)
        return None

    def _load_rng_state(self, checkpoint: str | None) -> None:
        if self._resumed is None:
            super()._load_rng_state(checkpoint)
        elif self._resumed.generators is not None:
            set_generator_states(self._resumed.generators, self.args.device)
            self._resumed.generators = None

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if self._resumed and self._order:
            num_batches = self._position.steps * self.args.gradient_accumulation_steps
        return super().get_resumed_dataloader(dataloader, num_batches)

    def _run_epoch(self, **given: Any) -> Any:  # type: ignore[override]
        run_epoch: Any = super()._run_epoch
        accumulation = self.args.gradient_accumulation_steps
        is_first = given["epoch"] == given["epochs_trained"]
        resumed = self._resumed if is_first else None
        if resumed and (
            resumed.extra["stops_early"] or self.state.global_step >= self.state.max_steps
        ):
            # Only what Trainer does at the end of an epoch is left.
            self.control.should_training_stop = True
            given.update(num_update_steps_per_epoch=0, steps_trained_in_current_epoch=accumulation)
            return run_epoch(**given)
        if resumed is None or self._order is None:
            steps = given["steps_trained_in_current_epoch"] // accumulation if is_first else 0
            size = self._order.step_samples if self._order else 0
            self._position = Position(given["epoch"], 0, steps, size, torch.get_rng_state())
        if self._order is None:
            return run_epoch(**given)
        with self._order.starting_at(self._position):
            if resumed:  # Trainer is told that it has done all steps of this epoch but those left.
                loader = given["train_dataloader"]
                done = (
                    given["num_update_steps_per_epoch"] - self._steps_left(loader)
                ) * accumulation
                given["steps_trained_in_current_epoch"] = done
                given["steps_in_epoch"] = done + len(loader) - self._position.steps * accumulation
            return run_epoch(**given)

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        """Trainer calls this after each step, and once more after each epoch."""
        if self._resumed:
            self._load_rng_state(None)  # The resumed epoch may have had no step left.
        super()._maybe_log_save_evaluate(*args, **kwargs)
        if self.state.global_step == self._counted_step:
            return
        self._counted_step = self.state.global_step
        self._position.steps += 1
        is_asked, is_last = should_stop(self.model), self.control.should_training_stop
        if not (is_asked or is_last or self.state.global_step % self.snapshot_steps == 0):
            return
        is_held = snapshot(self.model, self.optimizer.optimizer, self._extra(), skip_frozen=True)
        if is_asked and not is_last:
            if not is_held:
                self._save_checkpoint(self.model, None)
                self.accelerator.wait_for_everyone()
            # What follows `train` in the program is meant for a model that has finished.
            raise SystemExit(128 + signal.SIGTERM)

    def _extra(self) -> dict[str, Any]:
        scaler = self.accelerator.scaler
        has_steps_left = self.state.global_step < self.state.max_steps
        return {
            "step": self.state.global_step,
            "stops_early": self.control.should_training_stop and has_steps_left,
            "position": vars(self._position),
            "state": json.dumps(vars(self.state)),
            "callbacks": [json.dumps(each.state()) for each in self._stateful_callbacks()],
            "scheduler": self.lr_scheduler.state_dict(),
            "scaler": scaler.state_dict() if scaler is not None else None,
        }
