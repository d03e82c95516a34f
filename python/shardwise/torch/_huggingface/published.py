"""Loads a Transformers model's published weights into its engines.

Transformers' own rules say which stored tensors make each of the model's. Most only have another
name, and of those each rank reads just its shards. The rest are converted, as when a layer's
experts are stacked. The ranks take turns at that, so each reads its share of them, one at a time.
"""

import copy
import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from ...errors import ArgumentError
from .._objects import all_or_none
from .._shard.buffers import overwrite
from .._shard.engine_state import EngineState
from . import adapters, compat
from .files import Source, WeightFiles

_NAMES_IN_ERROR = 20
# For each tensor to load, by its `id`: those of the model's names for it that the source has.
Selection = dict[int, list[str]]


def listed(kind: str, names: set[str]) -> list[str]:
    """Returns a line that lists the names, or none if there are none."""
    shown = ", ".join(sorted(names)[:_NAMES_IN_ERROR])
    rest = f" and {len(names) - _NAMES_IN_ERROR} more" if len(names) > _NAMES_IN_ERROR else ""
    return [f"{kind}: {shown}{rest}"] if names else []


@dataclass(eq=False)
class _Recipe:
    """How some stored tensors become some of the model's."""

    # The model's name for the first result.
    target: str
    # Transformers' converter, or None if one stored tensor is taken as it is.
    converter: Any
    # Each stored name, with the converter's pattern that it has matched.
    inputs: list[tuple[str, str | None]] = field(default_factory=list)

    def run(self, model: nn.Module, read: Callable[[str], Tensor]) -> dict[str, Tensor]:
        if self.converter is None:
            return {self.target: read(self.inputs[0][0])}
        converter = copy.deepcopy(self.converter)
        for stored, pattern in self.inputs:
            converter.add_tensor(self.target, stored, pattern, functools.partial(read, stored))
        try:
            results = converter.convert(self.target, model=model, config=model.config)
        except (RuntimeError, ValueError, KeyError) as error:
            raise ArgumentError(
                f'the stored parts of "{self.target}" do not fit: {error}'
            ) from error
        return {name: each[0] if isinstance(each, list) else each for name, each in results.items()}


class PublishedWeights:
    """Matches a source with a model, and then loads it. Matching changes nothing."""

    def __init__(self, model: nn.Module, source: Source) -> None:
        """`model` is Transformers' own."""
        self._model = model
        self._files = WeightFiles(source)
        self._tensors = adapters.base_tensors(model)
        self._renamer = compat.Renamer(model, self._tensors, source.options.get("key_mapping"))
        # For each of the model's names that the source has: its recipe, and the resulting shape.
        self._made: dict[str, tuple[_Recipe, tuple[int, ...]]] = {}
        extra = self._find_recipes()
        self.loaded: Selection = {}
        missing, self.reshaped = self._match()
        self.missing, self.extra = self._renamer.without_harmless(missing, extra)

    def _find_recipes(self) -> set[str]:
        """Fills in `_made`, and returns the stored names that the model has no use for."""
        recipes: dict[str, _Recipe] = {}
        extra = set()
        for stored in sorted(self._files.names, key=self._renamer.sort_key):
            name, pattern = self._renamer.target_of(stored)
            if name in self._tensors:
                recipe = _Recipe(target=name, converter=self._renamer.converter_of.get(pattern))
                recipes.setdefault(name, recipe).inputs.append((stored, pattern))
            else:
                extra.add(name)
        for recipe in recipes.values():
            for name, result in recipe.run(self._model, self._files.describe).items():
                self._made[name] = recipe, tuple(result.shape)
        return extra

    def _match(self) -> tuple[set[str], set[str]]:
        """Fills in `loaded`, and returns the names that are missing, and those of another shape."""
        names_of: dict[int, list[str]] = {}
        for name, tensors in self._tensors.items():
            for tensor in tensors:
                names_of.setdefault(id(tensor), []).append(name)
        missing, reshaped = set(), set()
        for name, tensors in self._tensors.items():
            # A tied tensor may be stored under any of its names, and PEFT may have copied it.
            aliases = [name, *(alias for tensor in tensors for alias in names_of[id(tensor)])]
            found = next((alias for alias in aliases if alias in self._made), None)
            for tensor in tensors:
                if found is None:
                    missing.add(name)
                elif self._made[found][1] != tuple(tensor.shape):
                    reshaped.add(name)
                else:
                    self.loaded.setdefault(id(tensor), []).append(found)
        return missing, reshaped

    def _stored_as_is(self, name: str) -> str | None:
        """Returns the stored name from which an engine can read shards of a tensor, if any."""
        recipe = self._made[name][0]
        is_direct = self._files.is_safetensors and recipe.converter is None
        return recipe.inputs[0][0] if is_direct else None

    def read(self, name: str) -> Tensor:
        """Returns the whole tensor that has this name in the model."""
        return self._results_of(self._made[name][0])[name]

    def read_shards(
        self, engine_states: list[EngineState], selection: Selection, *, dry_run: bool = False
    ) -> None:
        """Has the engines read the selected parameters that need no conversion. Collective."""
        all_or_none(engine_states[0].comm, self._files.require_unchanged)
        renames: dict[str, str] = {}
        others: set[str] = set(self._files.names)
        for info in (info for owner in engine_states for info in owner.infos):
            stored = [self._stored_as_is(name) for name in selection.get(id(info.param), ())]
            if stored and stored[0]:  # The engine compares a tied tensor's stored copies.
                stored += [None] * len(info.names)
                renames |= {
                    name: its or stored[0] for name, its in zip(info.names, stored, strict=False)
                }
            others.update(info.names)
        if renames:
            first, *rest = engine_states
            first.engine.load(
                self._files.path,
                renames=renames,
                skip=sorted(others),
                verify_first=False,
                dry_run=dry_run,
                other_engines=[each.engine for each in rest],
                stream=first.stream,
            )

    def load(self, engine_states: list[EngineState]) -> None:
        """Loads the model's parameters and buffers. Collective."""
        self.read_shards(engine_states, self.loaded)
        self.convert_in_turns(engine_states, self.loaded)
        in_engines = {id(info.param) for owner in engine_states for info in owner.infos}
        all_or_none(engine_states[0].comm, lambda: self._load_buffers(in_engines))
        self._renamer.remember()

    def convert_in_turns(self, engine_states: list[EngineState], selection: Selection) -> None:
        """Gives the engines the selected parameters that `read_shards` leaves out. Collective."""
        receivers: dict[_Recipe, list[tuple[str, Callable[..., None]]]] = {}
        for owner in engine_states:
            for info in owner.infos:
                names = selection.get(id(info.param))
                if names and not self._stored_as_is(names[0]):
                    assign = functools.partial(owner.assign_weights, info)
                    receivers.setdefault(self._made[names[0]][0], []).append((names[0], assign))
        comm, recipes = engine_states[0].comm, list(receivers)
        for first in range(0, len(recipes), comm.size):
            turn = recipes[first : first + comm.size]
            own = turn[comm.rank] if comm.rank < len(turn) else None
            results = all_or_none(comm, functools.partial(self._results_of, own))
            for root, recipe in enumerate(turn):
                for name, receive in receivers[recipe]:
                    receive(results.get(name), root)
            results.clear()

    def _results_of(self, recipe: _Recipe | None) -> dict[str, Tensor]:
        return recipe.run(self._model, self._files.read) if recipe else {}

    def _load_buffers(self, in_engines: set[int]) -> None:
        for tensors in self._tensors.values():
            for tensor in tensors:
                if id(tensor) in self.loaded and id(tensor) not in in_engines:
                    overwrite(tensor, self.read(self.loaded[id(tensor)][0]))
