"""A data set's digest tells it from others, and leaves it as it was."""

import io
import itertools
import queue
import random

import datasets
import numpy
import pytest
import torch
from torch.utils.data import ChainDataset, Dataset, IterableDataset, Subset, TensorDataset

from shardwise import _data_digest

CPU = torch.device("cpu")


def digests(data, ranks=1, most=10_000):
    return [_data_digest.digest_of(data, rank, ranks, most, CPU) for rank in range(ranks)]


def matches(data, saved):
    assert all(each.is_comparable for each in saved)
    return all(_data_digest.matches(data, each, CPU) for each in saved)


class Stream(IterableDataset):
    def __init__(self, source):
        self.source = source

    def __iter__(self):
        return iter(self.source)


def table(numbers):
    return datasets.Dataset.from_dict({"ids": [[1, each] for each in numbers]})


KINDS = {
    "list": lambda numbers: [{"text": f"é{each}"} for each in numbers],
    "arrays": lambda numbers: [{"x": numpy.full((2, 2), each).T} for each in numbers],
    "tensors": lambda numbers: TensorDataset(torch.tensor(numbers).bfloat16()),
    "subset": lambda numbers: Subset(range(300), numbers),
    "table": table,
    "stream": Stream,
    "streamed table": lambda numbers: table(numbers).to_iterable_dataset(),
}


@pytest.mark.parametrize("kind", KINDS)
def test_any_one_sample_that_differs_is_noticed(kind):
    make, numbers = KINDS[kind], list(range(70))
    saved = digests(make(numbers), ranks=3)
    assert matches(make(numbers), saved)
    for place in numbers:
        assert not matches(make([*numbers[:place], 200, *numbers[place + 1 :]]), saved)


def test_a_stream_is_compared_as_far_as_the_training_takes_it():
    assert matches(Stream(range(99)), digests(Stream(range(10**15)), most=50))
    assert not matches(Stream(range(49)), digests(Stream(range(99)), most=50))
    assert not matches(Stream(range(10)), digests(Stream(range(9)), most=50))


def test_a_data_set_that_takes_too_long_is_compared_by_samples_from_all_over_it(monkeypatch):
    monkeypatch.setattr(_data_digest.time, "monotonic", itertools.count(step=0.1).__next__)
    numbers = numpy.arange(100_000)
    saved = digests(numbers)
    assert saved[0].count < 60 and matches(numbers, saved)
    for tenth in range(10):
        assert not matches(numpy.where(numbers // 10_000 == tenth, -1, numbers), saved)


class Augmented(Dataset):
    def __init__(self, label, seed=None):
        self.label, self.generator = label, numpy.random.default_rng(seed)

    def __len__(self):
        return 20

    def __getitem__(self, index):
        return {
            "own": self.generator.random(),
            "label": self.label + torch.rand(()) + random.random(),
        }


def test_random_changes_neither_hide_other_data_nor_use_up_the_generators():
    data, state = Augmented(0, seed=1), torch.get_rng_state()
    saved = digests(data)
    assert torch.equal(torch.get_rng_state(), state)
    assert data[0]["own"] == numpy.random.default_rng(1).random()
    assert matches(Augmented(0), saved) and not matches(Augmented(1), saved)


def test_a_stream_that_can_be_read_only_once_keeps_its_samples():
    class Draining(Stream):
        def __iter__(self):
            while self.source:
                yield self.source.pop(0)

    class FromQueue(Stream):
        def __iter__(self):
            return iter(self.source.get_nowait, None)

    lines, waiting = ["a\n", "b\n"], queue.Queue()
    for each in (*lines, None):
        waiting.put(each)
    file, chain = Stream(io.StringIO("a\nb\n")), ChainDataset([Stream(iter(lines))])
    for data in (file, chain, FromQueue(waiting), Draining(list(lines))):
        assert digests(data)[0].is_comparable == isinstance(data, Draining)
        assert list(iter(data)) == lines


@pytest.mark.parametrize("data", [None, {"by": 1, "name": 2}])
def test_data_that_only_the_programs_own_loader_can_read_is_not_compared(data):
    assert not digests(data)[0].is_comparable
