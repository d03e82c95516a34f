"""The states of a process's global random generators: PyTorch's, Python's and NumPy's."""

import random
import sys
from typing import Any

import torch

# PyTorch's state as it was last restored, until a resumed sampler has looked at it.
_restored: list[torch.Tensor] = []


def generator_states(device: torch.device) -> dict[str, Any]:
    """Returns them as plain data. Python's goes into a tensor, which is quicker to store."""
    version, words, gauss = random.getstate()
    states = {"torch": torch.get_rng_state(), "python": (version, torch.tensor(words), gauss)}
    if device.type == "cuda":
        states["cuda"] = torch.cuda.get_rng_state(device)
    if numpy_random := sys.modules.get("numpy.random"):
        states["numpy"] = numpy_random.get_state(legacy=False)
    return states


def set_generator_states(states: dict[str, Any], device: torch.device) -> None:
    torch.set_rng_state(states["torch"])
    _restored[:] = [states["torch"]]
    version, words, gauss = states["python"]
    random.setstate((version, tuple(words.tolist()), gauss))
    if "cuda" in states and device.type == "cuda":
        torch.cuda.set_rng_state(states["cuda"], device)
    if "numpy" in states:
        import numpy

        numpy.random.set_state(states["numpy"])


def undo_loader_seed() -> None:
    """Takes back the one number that a DataLoader has drawn since the states were restored.

    A loader draws a seed as each iteration begins. In the middle of an epoch, the run that is being
    resumed had drawn it already.
    """
    if not _restored:
        return
    state = _restored.pop()
    generator = torch.Generator().set_state(state)
    torch.empty((), dtype=torch.int64, device="cpu").random_(generator=generator)
    if torch.equal(generator.get_state(), torch.get_rng_state()):
        torch.set_rng_state(state)
