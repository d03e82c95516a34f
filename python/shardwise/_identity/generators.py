"""The random generators that a data set has of its own, and whether it has seeded them."""

import pickle
import random
from typing import Any

import numpy
import torch

KINDS = (random.Random, numpy.random.Generator, numpy.random.RandomState, torch.Generator)
# A name such as `from random import choice` is a method of a global generator.
_METHODS: Any = random.random, numpy.random.rand
GLOBAL = (*(each.__self__ for each in _METHODS), torch.default_generator)
_WORDS = 624


def _has_long_seed(state: tuple[int, ...]) -> bool:
    """Whether a Mersenne Twister that has yet to be used has had a seed as long as its state.

    The system gives such a seed. Seeding takes two passes over a fixed state: the first adds the
    seed's words in turn, and the second only mixes. Undoing both shows whether those words repeat.
    """
    if state[-1] != _WORDS:
        return False
    words, places = numpy.array(state[:-1], numpy.uint32), numpy.arange(_WORDS, dtype=numpy.uint32)
    fixed = numpy.array(numpy.random.RandomState(19650218).get_state(False)["state"]["key"])

    def mixed_in(values: Any, factor: int) -> Any:
        return numpy.roll(values ^ (values >> 30), 1) * numpy.uint32(factor)

    after_first_pass = (words + places) ^ mixed_in(words, 1566083941)
    seed = after_first_pass - (fixed ^ mixed_in(after_first_pass, 1664525))
    return len(set(seed.tolist())) > _WORDS // 2


def is_unseeded(generator: Any) -> bool:
    """Whether the system is known to have chosen the seed. For NumPy it chooses 128 bits."""
    if isinstance(generator, random.Random):
        return _has_long_seed(generator.getstate()[1])
    seeds = getattr(getattr(generator, "_bit_generator", None), "seed_seq", None)
    entropy = getattr(seeds, "entropy", None)
    return isinstance(entropy, int) and entropy.bit_length() > 64


def state_of(generator: Any) -> bytes:
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if isinstance(generator, numpy.random.Generator):
        return repr(generator.bit_generator.state).encode()
    is_pythons = isinstance(generator, random.Random)
    return pickle.dumps(generator.getstate() if is_pythons else generator.get_state(), protocol=5)
