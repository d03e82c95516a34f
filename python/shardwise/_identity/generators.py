"""The random generators that a data set has of its own."""

import contextlib
import pickle
import random
from collections.abc import Iterator
from typing import Any

import numpy
import torch

KINDS = (random.Random, numpy.random.Generator, numpy.random.RandomState, torch.Generator)
# A name such as `from random import choice` is a method of a global generator.
_GLOBAL = [each.__self__ for each in (random.seed, numpy.random.rand)]  # type: ignore[union-attr]


def _state_of(generator: Any) -> Any:
    if isinstance(generator, numpy.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, numpy.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def seeded_state(generator: Any) -> bytes:
    """Returns a generator's state, or nothing if the data set is known not to have chosen it."""
    seeds = getattr(getattr(generator, "bit_generator", None), "seed_seq", None)
    entropy = getattr(seeds, "entropy", None)
    is_unseeded = isinstance(entropy, int) and entropy.bit_length() > 64  # The system gives 128.
    if is_unseeded or generator in (*_GLOBAL, torch.default_generator):
        return b""
    state = _state_of(generator)
    return pickle.dumps(state.tolist() if torch.is_tensor(state) else state, protocol=5)


@contextlib.contextmanager
def restored(generators: list[Any]) -> Iterator[None]:
    """A scope after which the generators are as they were before it."""
    states = [_state_of(each) for each in generators]
    try:
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            _set_state(generator, state)
