"""The methods with which a sharded `Trainer` takes snapshots, and goes on from the latest."""

import functools
import json
import math
import os
import signal
from typing import Any

import torch
from transformers import TrainerState
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_callback import ExportableState

from ._core import heartbeat
from ._identity.record import TrainingRecord
from ._trainer import ShardedTrainer
from ._trainer_data import EpochOrder, Position, ResumedLoader, is_stream, start_persistent_workers
from ._trainer_folder import Snapshot, SnapshotFolder
from ._trainer_reference import ReferenceSnapshots
from ._trainer_stream import StreamReplay
from .torch import should_stop, snapshot
from .torch._checkpoint import prepared
from .torch._generators import generator_states, set_generator_states
from .torch._snapshots import load_state, write_snapshot


class SnapshottingTrainer(ShardedTrainer):
    """Trainer resumes as it would from a checkpoint, and these methods supply what it reads."""

    snapshot_steps: int
    snapshot_folder: str | os.PathLike[str]
    strict_resume: bool
    # What `shard` has noted, before any training could change it.
    _first_settings: dict[str, str]
    state: Any
    _tr_loss: torch.Tensor
    _own_snapshots: SnapshotFolder
    _training_record: TrainingRecord
    _reference_snapshots: ReferenceSnapshots
    _given_checkpoint: str | None
    # The snapshot that training is going on from.
    _resumed: Snapshot | None = None
    # The random generators as they were loaded, until the first step needs them.
    _loaded_generators: dict[str, Any] | None = None
    _order: EpochOrder | None = None
    _reads_stream: bool
    _position: Position
    _unlogged_loss: float
    # The last step that `_position` has counted.
    _counted_step = 0

    def _inner_training_loop(self, *args: Any, **kwargs: Any) -> Any:
        self._own_snapshots = self._snapshot_folder_for(kwargs["trial"])
        self._reference_snapshots = ReferenceSnapshots(self, self._own_snapshots.path)
        self.shard_now()
        should_stop(self.model)  # From now on a signal is noted, also in the loader's workers.
        self._given_checkpoint = kwargs["resume_from_checkpoint"]
        output = super()._inner_training_loop(*args, **kwargs)
        self._own_snapshots.note_finished()
        return output

    def _snapshot_folder_for(self, trial: Any) -> SnapshotFolder:
        """Each trial of `hyperparameter_search` has a subfolder, as it has in the output folder."""
        inner = os.path.relpath(self._get_output_dir(trial), self._get_output_dir(None))
        path = os.path.abspath(os.path.join(self.snapshot_folder, inner))
        return SnapshotFolder(path, logs=self.args.process_index == 0)

    def _find_snapshot(self, loader: Any) -> Snapshot | None:
        """Returns this training's latest snapshot, unless the given checkpoint is later."""
        if self.optimizer is None:  # As for a model that was sharded earlier
            self.create_optimizer()
        self._training_record = TrainingRecord.of(self, loader, self._first_settings)
        if (found := self._own_snapshots.enter(prepared(self.model, None))) is None:
            return None
        if checkpoint := self._given_checkpoint:
            saved = TrainerState.load_from_json(os.path.join(checkpoint, TRAINER_STATE_NAME))
            if saved.global_step > found.extra["step"]:
                return None
        self._own_snapshots.accept(found, self._training_record, is_strict=self.strict_resume)
        return found

    def _resume_from(self, checkpoint: str | None) -> str | None:
        """Returns the checkpoint that Trainer is told of. For a snapshot it finds no files."""
        return self._own_snapshots.path if self._resumed else checkpoint

    def _step_samples(self) -> int:
        return (
            self._order.step_samples if self._order else self.get_total_train_batch_size(self.args)
        )

    def _position_in(self, extra: dict[str, Any]) -> Position:
        """Returns a snapshot's position, for this job's steps."""
        position = Position(**extra["position"])
        position.adapt(self._step_samples(), can_start_anywhere=self._order is not None)
        if extra["ranks"] != self.args.world_size:
            position.stream_checksums = []
        if self.args.ignore_data_skip:
            position.steps = 0
        return position

    def _steps_left(self, loader: Any) -> int:
        """Returns the steps that the loader has for the rest of the position's epoch."""
        steps = math.ceil(len(loader) / self.args.gradient_accumulation_steps)
        return max(0, steps - self._position.steps)

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        """On other ranks an epoch has other steps, which moves the last step or the last epoch."""
        self._resumed = self._find_snapshot(dataloader)
        values = list(super().set_initial_training_values(args, dataloader))
        accumulation = args.gradient_accumulation_steps
        self._order = None if args.ignore_data_skip else EpochOrder.of(dataloader, accumulation)
        self._reads_stream = is_stream(dataloader)
        if self._resumed is None:
            return tuple(values)
        self._position = self._position_in(self._resumed.extra)
        if self._order is None:
            return tuple(values)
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
        checkpoint = self._resume_from(checkpoint)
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
            accumulation = self.args.gradient_accumulation_steps
            place = self._position.epoch, self._position.steps * accumulation
        self._counted_step = self.state.global_step
        return place

    def _prepare_for_training(self, max_steps: int, loader: Any, checkpoint: Any) -> Any:
        prepare: Any = super()._prepare_for_training
        return prepare(max_steps, loader, self._resume_from(checkpoint))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if self._resumed is None:
            return super()._load_optimizer_and_scheduler(checkpoint)
        self._reference_snapshots.load(self._resumed.extra["reference"])
        sharding = prepared(self.model, self.optimizer.optimizer)
        extra = load_state(sharding, self._resumed.path, with_optimizers=True)
        self._position = self._position_in(extra)  # This one has the rank's own generators.
        self.lr_scheduler.load_state_dict(extra["scheduler"])
        self._unlogged_loss = extra["unlogged_loss"]
        if self.accelerator.scaler is not None and extra["scaler"]:
            self.accelerator.scaler.load_state_dict(extra["scaler"])
        self._loaded_generators = generator_states(self.args.device)
        return None

    def _load_rng_state(self, checkpoint: str | None) -> None:
        if self._resumed is None:
            super()._load_rng_state(checkpoint)
        elif self._loaded_generators is not None:
            set_generator_states(self._loaded_generators, self.args.device)
            self._loaded_generators = None

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        skip = functools.partial(super().get_resumed_dataloader, dataloader)
        if self._resumed is None:
            return skip(num_batches)
        done = self._position.steps * self.args.gradient_accumulation_steps
        if done == 0 or self.control.should_training_stop:
            return skip(done)
        generators = self._position.batch_generators
        on_arrival = functools.partial(self._load_rng_state, None)
        replay = None
        if self._position.stream_checksums:
            first, last = self._position.stream_checksums
            replay = StreamReplay(first, last, self._position.epoch, self.strict_resume)
        return ResumedLoader(skip, done, generators, self.args.device, on_arrival, replay)

    def get_batch_samples(self, epoch_iterator: Any, num_batches: int, device: Any) -> Any:
        batches = self._position.noting_generators(epoch_iterator, self.args.device)
        taken, items = super().get_batch_samples(batches, num_batches, device)
        if taken and self._reads_stream:
            self._position.note_stream_batches(taken)
        return taken, items

    def _begin_epoch(self, epoch: int, batches_done: int, checkpoint: str | None) -> None:
        """Makes the position that of an epoch whose order has yet to be drawn."""
        if checkpoint is not None and batches_done == 0:
            self._load_rng_state(checkpoint)  # As Trainer is about to
        steps = batches_done // self.args.gradient_accumulation_steps
        generators = generator_states(self.args.device)
        self._position = Position(epoch, 0, steps, self._step_samples(), generators)

    def _run_epoch(self, **given: Any) -> Any:  # type: ignore[override]
        run_epoch: Any = super()._run_epoch
        given["resume_from_checkpoint"] = self._resume_from(given["resume_from_checkpoint"])
        accumulation = self.args.gradient_accumulation_steps
        is_first = given["epoch"] == given["epochs_trained"]
        resumed = self._resumed if is_first else None
        if self._resumed and given["epoch"] == given["epochs_trained"] + 1:
            start_persistent_workers(given["train_dataloader"])
        if resumed:  # The next line of the log is a mean over steps from before the snapshot too.
            self._tr_loss += self._unlogged_loss
            self._total_loss_scalar = -self._unlogged_loss
            self._globalstep_last_logged = resumed.extra["last_logged_step"]
        if resumed and (
            resumed.extra["stops_early"] or self.state.global_step >= self.state.max_steps
        ):
            # Only what Trainer does at the end of an epoch is left.
            self.control.should_training_stop = True
            given.update(num_update_steps_per_epoch=0, steps_trained_in_current_epoch=accumulation)
            return run_epoch(**given)
        if resumed and (self._position.start > 0 or self._position.steps > 0):
            set_generator_states(self._position.epoch_generators, self.args.device)
        elif is_first:
            batches_done = given["steps_trained_in_current_epoch"]
            self._begin_epoch(given["epoch"], batches_done, given["resume_from_checkpoint"])
        else:
            self._begin_epoch(given["epoch"], 0, None)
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

    def prediction_step(self, *args: Any, **kwargs: Any) -> Any:
        heartbeat()  # A compiled model, or one that is not sharded, gives none itself.
        return super().prediction_step(*args, **kwargs)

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
        self._reference_snapshots.take(self.state.global_step)
        optimizer, extra = self.optimizer.optimizer, self._extra()
        is_held = snapshot(self.model, optimizer, extra=extra, skip_frozen=True)
        if is_asked and not is_last:
            if not is_held:
                self._reference_snapshots.write()
                write_snapshot(prepared(self.model, optimizer), extra, skip_frozen=True)
            # What follows `train` in the program is meant for a model that has finished.
            raise SystemExit(128 + signal.SIGTERM)

    def _extra(self) -> dict[str, Any]:
        scaler = self.accelerator.scaler
        has_steps_left = self.state.global_step < self.state.max_steps
        return {
            "step": self.state.global_step,
            "stops_early": self.control.should_training_stop and has_steps_left,
            "training": vars(self._training_record) if self.args.process_index == 0 else None,
            "reference": self._reference_snapshots.latest,
            "unlogged_loss": self._tr_loss.item(),
            "last_logged_step": self._globalstep_last_logged,
            "ranks": self.args.world_size,
            "position": vars(self._position),
            "state": json.dumps(vars(self.state)),
            "callbacks": [json.dumps(each.state()) for each in self._stateful_callbacks()],
            "scheduler": self.lr_scheduler.state_dict(),
            "scaler": scaler.state_dict() if scaler is not None else None,
        }
