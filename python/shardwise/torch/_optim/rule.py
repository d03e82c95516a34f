"""An update rule: how one optimizer's arithmetic and state are mapped onto its engine."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, Self

from torch import Tensor
from torch.optim import Optimizer

from ... import _core
from ...errors import ArgumentError
from .._shard.engine_state import EngineState
from .._shard.params import ParamInfo
from .._tensors import is_strided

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


def check_shape(info: ParamInfo, key: str, value: object) -> None:
    """Raises for a tensor of state that cannot be sharded as its parameter is."""
    if isinstance(value, Tensor) and value.ndim > 0 and value.shape != info.param.shape:
        raise ArgumentError(
            f'{key} of "{info.name}" has shape {tuple(value.shape)}, but the parameter has '
            f"{tuple(info.param.shape)}"
        )


def describe_keys(state: Mapping[str, Any]) -> dict[str, bool]:
    return {key: is_strided(value) for key, value in state.items()}


def copy_if_tensor(value: Any) -> Any:
    return value.detach().clone() if is_strided(value) else value


class Rule(ABC):
    """The base of `FusedRule`, `ElementRule` and `TensorRule`."""

    # The rule's name in checkpoints, which must never change.
    stored_name: str

    def __init__(self, owner: EngineState, optimizer: Optimizer) -> None:
        self.owner = owner
        self._optimizer = optimizer
        # The state that belongs to no parameter, such as one count of steps.
        self.common: dict[str, Any] = {}

    @abstractmethod
    def step(self) -> None:
        """Updates the weights from the gradients, whose norm is known. Collective."""

    @abstractmethod
    def state_keys(self, info: ParamInfo) -> dict[str, bool]:
        """Returns the keys of a parameter's state, and for each whether its value is a tensor."""

    @abstractmethod
    def read_state(self, info: ParamInfo, key: str) -> Any:
        """Returns a whole copy of a tensor, or any other value itself. It needs no other rank."""

    def join_step(self) -> None:  # noqa: B027
        """Waits until all ranks have come to the step, unless `write_state` does so by itself."""

    @abstractmethod
    def write_state(self, info: ParamInfo, values: dict[str, Any], deleted: set[str]) -> None:
        """Changes some entries of a parameter's state. Collective."""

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

    def blobs(self) -> Blobs:
        """Returns the state that the engine does not hold, for a checkpoint."""
        return {}, {}

    def prepare_load(self, read_blob: BlobReader) -> Callable[[], None]:
        """Reads the `blobs`. The function that it returns applies them, after the engine's load."""
        return lambda: None
