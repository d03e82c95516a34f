"""Starts a Trainer's ranks with `shardwise.spawn`, and brings their results back."""

import queue
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from .._spawn import spawn
from ..torch._frameworks import is_on_meta

if TYPE_CHECKING:
    from lightning.pytorch import Trainer
    from lightning.pytorch.strategies.launchers import _MultiProcessingLauncher as _Base
else:
    _Base = object


def _checkpointers(trainer: "Trainer") -> list[Any]:
    """Returns the callbacks that are like `ModelCheckpoint`."""
    return [each for each in trainer.checkpoint_callbacks if hasattr(each, "best_k_models")]


class Launcher(_Base):
    """Starts the ranks with `shardwise.spawn`.

    Lightning's own launcher hangs on a result that does not fit a pipe, and fails in a notebook.
    """

    # Lightning's `_GlobalStateSnapshot`, which a subclass sets.
    snapshot_class: Any

    @property
    def is_interactive_compatible(self) -> bool:
        return True

    def launch(
        self,
        function: Callable[..., Any],
        *args: Any,
        trainer: "Trainer | None" = None,
        **kwargs: Any,
    ) -> Any:
        strategy: Any = self._strategy
        is_fit = trainer is not None and trainer.state.fn == "fit"
        if is_fit and self._already_fit:
            raise RuntimeError(
                "a spawned Trainer can fit only once, since its progress stays in the workers. "
                "Make another, and pass it a ckpt_path."
            )
        cluster, machines = strategy.cluster_environment, strategy.num_nodes
        output = spawn(
            self._work,
            strategy.num_processes,
            (trainer, (function, args, kwargs), self.snapshot_class.capture()),
            start_method="fork" if self._start_method == "fork" else "spawn",
            machines=machines,
            machine=cluster.node_rank(),
            master=f"{cluster.main_address}:{cluster.main_port}" if machines > 1 else None,
        )
        if trainer is None:
            return output
        self._already_fit |= is_fit
        if output.weights_path is not None and is_on_meta(trainer.lightning_module):
            trainer.lightning_module.to_empty(device="cpu")
        self._recover_results_in_main_process(output, trainer)
        for callback, state in zip(_checkpointers(trainer), output.extra["states"], strict=False):
            callback.dirpath = state["dirpath"]
            callback.load_state_dict(state)
        return output.trainer_results

    def _work(self, rank: int, trainer: "Trainer | None", call: Any, states: Any) -> Any:
        strategy: Any = self._strategy
        local_rank = rank % strategy.num_processes
        results: queue.Queue[Any] = queue.Queue()
        function, args, kwargs = call
        self._wrapping_function(local_rank, trainer, function, args, kwargs, results, states)
        return results.get() if local_rank == 0 else None

    def get_extra_results(self, trainer: "Trainer") -> dict[str, Any]:
        states = [callback.state_dict() for callback in _checkpointers(trainer)]
        return {**super().get_extra_results(trainer), "states": states}
