"""An update rule: how one optimizer's arithmetic and state are mapped onto its engine."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, Self

from torch.optim import Optimizer

from ... import _core
from .._shard.engine_state import EngineState
from .._shard.params import ParamInfo

# Each parameter's state in whole tensors, as the plain optimizer would have it.
States = dict[ParamInfo, dict[str, Any]]
# The blobs that rank 0 saves for all ranks, and those that each rank saves for itself.
Blobs = tuple[dict[str, bytes], dict[str, bytes]]
# Reads one of a rule's blobs from a checkpoint, by its name and its rank, or None if it is shared.
BlobReader = Callable[[str, int | None], bytes | None]


def group_settings(groups: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Returns the groups without their parameters, and without functions, which are not saved."""
    members = ("params", "param_names")
    return [{k: v for k, v in g.items() if k not in members and not callable(v)} for g in groups]


def common_state_in(state: Mapping[Any, Any]) -> dict[str, Any]:
    """Returns what an optimizer keeps beside its parameters' states, such as one count of steps."""
    return {key: value for key, value in state.items() if isinstance(key, str)}


class Rule(ABC):
    """The base of `FusedRule`, `ElementRule` and `TensorRule`."""

    # The rule's name in checkpoints, which must never change.
    stored_name: str
    # Whether the optimizer has any state after a step.
    keeps_state = True

    def __init__(self, owner: EngineState, optimizer: Optimizer) -> None:
        self._owner = owner
        self._optimizer = optimizer

    @abstractmethod
    def step(self, max_value: float | None) -> None:
        """Updates the weights from the gradients, clamped to `max_value`. Collective."""

    @abstractmethod
    def export_states(self, root: int) -> States:
        """Collects the states on the root's CPU. Collective."""

    @abstractmethod
    def import_states(self, states: States) -> None:
        """Replaces the states by these, which every rank passes. Collective."""

    @abstractmethod
    def take_over(self, old: Self) -> None:
        """Takes the state from the same optimizer's rule for an earlier engine. Collective."""

    def settings(self) -> list[_core.Optimizer]:
        """Returns what the engine is to do for each of the optimizer's groups."""
        return [_core.external()] * len(self._optimizer.param_groups)

    def fits_optimizer(self) -> bool:
        """Whether the engine has room for all the state that the optimizer's settings now need."""
        return True

    def send_settings(self) -> None:  # noqa: B027
        """Gives the engine the groups' current settings, before a step."""

    def forget_settings(self) -> None:  # noqa: B027
        """Drops what is known of the groups' earlier settings, since a load has replaced them."""

    def common_state(self) -> dict[str, Any]:
        """Returns the state that belongs to no parameter."""
        return {}

    def set_common_state(self, state: dict[str, Any]) -> None:  # noqa: B027
        """Restores what `common_state` has returned."""

    def blobs(self) -> Blobs:
        """Returns the state that the engine does not hold, for a checkpoint."""
        return {}, {}

    def prepare_load(self, read_blob: BlobReader) -> Callable[[], None]:
        """Reads the `blobs`. The function that it returns applies them, after the engine's load."""
        return lambda: None
