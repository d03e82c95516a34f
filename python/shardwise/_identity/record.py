"""What a snapshot stores about its training, and how two such records differ."""

import dataclasses
from collections.abc import Iterable
from typing import Any, Self

from accelerate.data_loader import IterableDatasetShard
from accelerate.utils import gather_object

from .._trainer import ShardedTrainer
from .code import hash_modules
from .data import hash_data
from .settings import SCALED_SETTINGS, settings_of


def _data_of(trainer: Any, loader: Any) -> Any:
    """Returns the data as the program gave it. A loader of its own may have any, or be the data."""
    makes_loader = getattr(trainer.get_train_dataloader, "__func__", None)
    if makes_loader is ShardedTrainer.get_train_dataloader:
        return trainer.train_dataset
    data = getattr(loader, "dataset", loader)
    return data.dataset if isinstance(data, IterableDatasetShard) else data


def _differing(saved: dict[str, Any], own: dict[str, Any], names: Iterable[str]) -> list[str]:
    pairs = {name: {saved.get(name, ""), own.get(name, "")} for name in names}
    return sorted(name for name, pair in pairs.items() if len(pair - {None}) == 2)


@dataclasses.dataclass(frozen=True)
class TrainingRecord:
    # Rank 0's settings and modules, and each rank's data.
    settings: dict[str, str | None]
    modules: dict[str, int]
    data: list[dict[str, int]]

    @classmethod
    def of(cls, trainer: Any, loader: Any, more_settings: dict[str, str]) -> Self:
        """Every rank must call it, and gets the same record."""
        own: list[Any] = [hash_data(_data_of(trainer, loader))]
        if trainer.args.process_index == 0:
            own = [{**more_settings, **settings_of(trainer)}, hash_modules(), *own]
        settings, modules, *data = gather_object(own)
        return cls(settings=settings, modules=modules, data=data)

    def differences(self, saved: Self) -> list[str]:
        """Returns the names of what differs, in the user's terms."""
        has_same_ranks = len(saved.data) == len(self.data)
        compared = {*saved.settings, *self.settings}
        if not has_same_ranks:
            compared -= {*SCALED_SETTINGS}
        names = _differing(saved.settings, self.settings, compared)
        names += [f"the data set's {name}" for name in self._other_data(saved)]
        # A program may import some modules only at times.
        modules = _differing(saved.modules, self.modules, saved.modules.keys() & self.modules)
        return names + [
            "the script" if name == "__main__" else f"the code of {name}" for name in modules
        ]

    def _other_data(self, saved: Self) -> list[str]:
        is_whole = all(each == ranks[0] for ranks in (saved.data, self.data) for each in ranks)
        if len(saved.data) != len(self.data) and not is_whole:
            return []  # Each rank has a part, and the parts of other ranks cannot be compared.
        pairs = zip(saved.data, self.data, strict=False)
        return sorted({name for old, new in pairs for name, _ in old.items() ^ new.items()})
