"""Every name of Transformers', PEFT's and Accelerate's that we use and that they do not document.

Each is looked up at its first use, and one that a release lacks gives an error that names it.
"""

import importlib.metadata
import pkgutil
import sys
import types
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from ...errors import UnavailableError

_TESTED = {"transformers": "5.27", "peft": "0.22", "accelerate": "1.16"}


def _unavailable(package: str, name: str) -> UnavailableError:
    return UnavailableError(
        f"{package} {importlib.metadata.version(package)} lacks {name}, which Shardwise needs. "
        f"Install {package} {_TESTED[package]}, which has been tested, or a later Shardwise."
    )


def needed(path: str) -> Any:
    """Looks up "module:dotted.name"."""
    try:
        return pkgutil.resolve_name(path)
    except (AttributeError, ImportError) as error:
        name = path.replace(":", ".")
        raise _unavailable(name.partition(".")[0], name) from error


def require_members(package: str, owner: object, names: Iterable[str]) -> None:
    for name in names:
        if not hasattr(owner, name):
            kind = owner if isinstance(owner, type) else type(owner)
            raise _unavailable(package, f"{kind.__name__}.{name}")


def _is_instance(value: object, module: str, name: str) -> bool:
    return module in sys.modules and isinstance(value, needed(f"{module}:{name}"))


# Transformers' models.


def is_transformers_model(module: nn.Module) -> bool:
    return _is_instance(module, "transformers.modeling_utils", "PreTrainedModel")


def has_been_loaded(model: nn.Module) -> bool:
    """Whether `from_pretrained` has made the model."""
    return "_weight_conversions" in vars(model)


def initialize(model: Any, module: nn.Module) -> None:
    """Gives one of a model's modules its first values, as the model's constructor does."""
    require_members("transformers", model, ["_init_weights"])
    model._init_weights(module)


def tied_names(model: Any) -> dict[str, str]:
    """Returns the name of each of a model's tied weights, with that of its source."""
    require_members("transformers", model, ["get_expanded_tied_weights_keys"])
    return dict(model.get_expanded_tied_weights_keys())


def forget_loading(tensor: Tensor) -> None:
    """Removes the mark that makes `initialize` pass over a tensor."""
    vars(tensor).pop("_is_hf_initialized", None)


# Transformers' weight files.


def find_file(name: str, file: str, hub_options: dict[str, Any]) -> str | None:
    """Returns the path of a model's file if it has one, and downloads it if need be."""
    find = needed("transformers.utils.hub:cached_file")
    path: str | None = find(name, file, _raise_exceptions_for_missing_entries=False, **hub_options)
    return path


def shard_files(name: str, index: str, hub_options: dict[str, Any]) -> list[str]:
    """Returns the files that an index lists, and downloads them if need be."""
    find = needed("transformers.utils.hub:get_checkpoint_shard_files")
    return list(find(name, index, **hub_options)[0])


def map_pickled_weights(path: str) -> dict[str, Tensor]:
    return dict(needed("transformers.modeling_utils:load_state_dict")(path))


class Renamer:
    """Transformers' rules for the names and the layouts in which a model's weights are stored."""

    def __init__(
        self, model: Any, names: dict[str, Any], key_mapping: dict[str, str] | None
    ) -> None:
        """The keys of `names` are those of the model's state dict."""
        loading = "transformers.core_model_loading"
        self._model, self._names = model, names
        self._rename = needed(f"{loading}:rename_source_key")
        self.sort_key = needed(f"{loading}:dot_natural_key")
        find = needed("transformers.conversion_mapping:get_model_conversion_mapping")
        self._rules = find(model, key_mapping)
        renaming, converter = (needed(f"{loading}:Weight{n}") for n in ("Renaming", "Converter"))
        self._renamings = [rule for rule in self._rules if isinstance(rule, renaming)]
        self._converters = [rule for rule in self._rules if isinstance(rule, converter)]
        self.converter_of = {p: each for each in self._converters for p in each.source_patterns}

    def target_of(self, stored: str) -> tuple[str, str | None]:
        """Returns the model's name for a stored tensor, and the pattern of any converter."""
        context = self._model.base_model_prefix, self._names
        name, pattern = self._rename(stored, self._renamings, self._converters, *context)
        if name not in self._names and stored in self._names:
            name, pattern = self._rename(stored, [], [], *context)
        return name, pattern

    def without_harmless(self, missing: set[str], extra: set[str]) -> tuple[set[str], set[str]]:
        """Drops the names that the model's class expects to be missing, or to be left over."""
        require_members("transformers", self._model, ["_adjust_missing_and_unexpected_keys"])
        report = types.SimpleNamespace(missing_keys=missing, unexpected_keys=extra)
        self._model._adjust_missing_and_unexpected_keys(report)
        return report.missing_keys, report.unexpected_keys

    def remember(self) -> None:
        """Has `save_pretrained` reverse the rules that were used, as after `from_pretrained`."""
        self._model._weight_conversions = [rule for rule in self._rules if rule.was_used()]


# PEFT.


def is_peft_model(module: nn.Module) -> bool:
    return _is_instance(module, "peft", "PeftModel")


def is_adapted_layer(module: nn.Module) -> bool:
    return _is_instance(module, "peft.tuners.tuners_utils", "BaseTunerLayer")


def is_lora_layer(module: nn.Module) -> bool:
    return _is_instance(module, "peft.tuners.lora", "LoraLayer")


def peft_saving_module() -> Any:
    """Returns the module in which `save_pretrained` finds `get_peft_model_state_dict`."""
    needed("peft.peft_model:get_peft_model_state_dict")
    return sys.modules["peft.peft_model"]


# Accelerate.


class PreparedObjects:
    """An accelerator's own lists of what it saves and loads, which may be changed in place."""

    def __init__(self, accelerator: Any) -> None:
        members = ["_models", "_optimizers", "_save_model_state_pre_hook"]
        require_members("accelerate", accelerator, members)
        self.models: list[nn.Module] = accelerator._models
        self.optimizers: list[Any] = accelerator._optimizers
        self.has_save_hooks = bool(accelerator._save_model_state_pre_hook)


# Trainer.

# The private methods that `ShardedTrainer` overrides.
TRAINER_METHODS = (
    *("_save_optimizer_and_scheduler", "_load_optimizer_and_scheduler"),
    *("_load_from_checkpoint", "_load_best_model"),
)
# Those that `SnapshottingTrainer` overrides or calls besides.
SNAPSHOT_METHODS = (
    *("_inner_training_loop", "_init_training_state", "_run_epoch", "_maybe_log_save_evaluate"),
    *("_prepare_for_training", "_load_rng_state", "get_resumed_dataloader", "_get_output_dir"),
    "get_batch_samples",
)


def generation_options(trainer: Any) -> dict[str, Any]:
    """Returns what a `Seq2SeqTrainer` is going to pass to `generate` in this evaluation."""
    return getattr(trainer, "_gen_kwargs", {})


# Datasets.


def is_table(data: object) -> bool:
    return _is_instance(data, "datasets", "Dataset")


def is_table_stream(data: object) -> bool:
    return _is_instance(data, "datasets", "IterableDataset")
