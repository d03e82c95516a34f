"""What a snapshot stores about its training besides the data, and what two such records show."""

import dataclasses
import itertools
import os
from typing import Any, NamedTuple, Self

from . import call_site
from .hashing import differing
from .recipe import recipe_of, schedule_of
from .settings import differences, settings_of
from .weights import hash_all, hash_start, origin_of


class Sharded(NamedTuple):
    """What is known only when a trainer is sharded. `train` may load other weights."""

    calls: str
    command: str
    start: str
    all_weights: str
    max_grad_norm: float | None

    @classmethod
    def now(cls, trainer: Any, max_grad_norm: float | None) -> Self:
        is_first = trainer.args.process_index == 0
        start, all_weights = (
            each(trainer.model) if is_first else "" for each in (hash_start, hash_all)
        )
        return cls(call_site.calls(), call_site.command(), start, all_weights, max_grad_norm)


@dataclasses.dataclass(frozen=True)
class TrainingRecord:
    settings: dict[str, str]
    recipe: dict[str, str]
    schedule: dict[str, str]
    # Hashes of the weights that it has started from. They are None if `train` was given a
    # checkpoint in the output folder, which is taken to be the training's own.
    start: dict[str, str] | None
    all_weights: str
    command: str
    calls: str
    turn: dict[str, str]

    @classmethod
    def of(cls, trainer: Any, sharded: Sharded, checkpoint: str | None) -> Self:
        output = os.path.abspath(trainer.args.output_dir or ".")
        is_own = checkpoint and os.path.abspath(checkpoint).startswith(output + "/")
        start = {
            "the first weights": sharded.start,
            "resume_from_checkpoint": origin_of(os.fspath(checkpoint or "")),
        }
        return cls(
            settings=settings_of(trainer) | {"shard()'s max_grad_norm": str(sharded.max_grad_norm)},
            recipe=recipe_of(trainer, trainer.callback_handler.callbacks),
            schedule=schedule_of(trainer),
            start=None if is_own else start,
            all_weights=sharded.all_weights,
            command=sharded.command,
            calls=sharded.calls,
            turn=call_site.turn(),
        )

    def other_settings(self, saved: Self) -> str:
        """Returns the names of the settings by which a snapshot is another training's."""
        return ", ".join(differences(saved.settings, self.settings))

    def other_recipe(self, saved: Self, is_same_job: bool) -> str:
        """Returns the names of what else differs, which may or may not change the training."""
        pairs = [(saved.recipe, self.recipe)]
        if saved.settings["world_size"] == self.settings["world_size"]:
            pairs.append((saved.schedule, self.schedule))
        # If the same lines of one job have made other weights, those are random after all.
        is_restart = is_same_job and (saved.calls, saved.turn) == (self.calls, self.turn)
        if saved.start and self.start and not is_restart:
            pairs.append((saved.start, self.start))
            if saved.command != self.command and not is_same_job:
                name = "its command and some first weights, which may just be random"
                pairs.append(({name: saved.all_weights}, {name: self.all_weights}))
        return ", ".join(filter(None, itertools.starmap(differing, pairs)))

    def other_turn(self, saved: Self) -> str:
        """Returns the loop variables that differ. Only loops that both are in count."""
        return ", ".join(k for k, each in self.turn.items() if saved.turn.get(k, each) != each)
