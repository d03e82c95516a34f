import itertools
import pickle

import numpy
import pytest
import torch
from torch.utils import data

import shardwise
import shardwise.torch as swt
from ranks import on_ranks

Padded, Unrepeated = swt.DistributedSampler, swt.UnrepeatedDistributedSampler


def dealt(kind, samples, size, epoch=0, **options):
    samplers = [kind(range(samples), size, rank, **options) for rank in range(size)]
    for sampler in samplers:
        sampler.set_epoch(epoch)
    indices = [list(pickle.loads(pickle.dumps(sampler))) for sampler in samplers]
    assert [len(sampler) for sampler in samplers] == [len(each) for each in indices]
    return indices


def test_gives_the_indices_of_pytorchs_sampler():
    for samples, size, drops, seed in itertools.product(
        [0, 2, 5, 9001], [1, 3, 5], [False, True], [-1, 42]
    ):
        for options in ({"shuffle": False}, {"seed": seed, "epoch": 3}):
            theirs = dealt(data.DistributedSampler, samples, size, drop_last=drops, **options)
            assert dealt(Padded, samples, size, drop_last=drops, **options) == theirs


def test_the_unrepeated_sampler_gives_each_sample_once_and_heeds_its_seed():
    assert dealt(Unrepeated, 5, 3, shuffle=False) == [[0, 3], [1, 4], [2]]
    assert dealt(Unrepeated, 2, 5, shuffle=False) == [[0], [1], [], [], []]
    assert dealt(Unrepeated, 0, 2) == [[], []]
    assert dealt(Unrepeated, 10, 3, seed=42) == [[2, 8, 0, 7], [6, 4, 9], [1, 5, 3]]
    assert dealt(Unrepeated, 10, 3, 1, seed=42) == [[8, 0, 6, 3], [4, 5, 7], [9, 1, 2]]


@pytest.mark.parametrize("workers", [0, 1])
def test_resumes_in_mid_epoch_on_other_ranks(workers):
    @on_ranks(2)
    def state(rank):
        sampler = Padded(range(12))
        loader = iter(data.DataLoader(range(12), 3, sampler=sampler, num_workers=workers))
        assert next(loader).tolist() == [[8, 5, 7], [0, 9, 4]][rank]
        return sampler.state_dict(3 if workers else None)

    @on_ranks(3)
    def _(rank):
        sampler = Padded(range(12))
        sampler.load_state_dict(state)
        sampler.set_epoch(0)
        loader = data.DataLoader(range(12), 3, sampler=sampler, num_workers=workers)
        assert len(sampler) == 4
        assert [batch.tolist() for batch in loader] == [[[2, 1], [10, 11], [3, 6]][rank]]
        assert sampler.state_dict()["position"] == 12 and len(list(sampler)) == 4

    with pytest.raises(shardwise.ArgumentError, match="12"):
        Padded(range(13)).load_state_dict(state)


def test_records_batches_also_when_the_loader_reads_ahead():
    @on_ranks(2)
    def _(rank):
        batches = swt.RecordingBatchSampler(
            swt.UnrepeatedDistributedSamplerWrapper([4, 2, 0, 3, 1]), 2
        )
        expected = [[[4, 0], [1]], [[2, 3]]][rank]
        for _ in range(2):
            loader = data.DataLoader(range(5), batch_sampler=batches, num_workers=1)
            assert [batch.tolist() for batch in loader] == batches.batches == expected
        batches.load_state_dict(batches.state_dict(consumed=1))
        assert list(batches) == expected[1:]
        assert list(swt.DistributedSamplerWrapper([4, 2, 0])) == [[4, 0], [2, 4]][rank]


def test_a_wrapped_random_sampler_is_covered_once_and_resumes():
    class Random(data.RandomSampler):
        def set_epoch(self, epoch):
            self.epoch = epoch

    @on_ranks(2)
    def _(rank):
        torch.manual_seed(rank)
        sampler = swt.UnrepeatedDistributedSamplerWrapper(Random(range(6)))
        sampler.set_epoch(4)
        own, both = torch.tensor(list(sampler)), torch.empty(6, dtype=torch.int64)
        shardwise.Communicator().all_gather(own, both)
        assert sorted(both.tolist()) == list(range(6)) and sampler.sampler.epoch == 4

        resumed = swt.UnrepeatedDistributedSamplerWrapper(Random(range(6)))
        resumed.load_state_dict(sampler.state_dict(consumed=1))
        assert list(resumed) == own[1:].tolist() and resumed.sampler.epoch == 4


def test_a_sampler_may_be_made_before_the_ranks_are_started():
    sampler = Padded(range(5), shuffle=False, seed=numpy.int64(3))
    batches = swt.RecordingBatchSampler(sampler, 2)

    @on_ranks(2)
    def _(rank):
        assert list(batches) == [[[0, 2], [4]], [[1, 3], [0]]][rank]
        assert batches.state_dict(consumed=2) == batches.state_dict()


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("make", [Padded, swt.DistributedSamplerWrapper])
def test_loses_no_sample_that_a_loaders_workers_have_read_ahead(make, persistent):
    def loader_of(sampler):
        return data.DataLoader(
            range(1000), 32, sampler=sampler, num_workers=2, persistent_workers=persistent
        )

    for batches in (1, 30, 32):
        sampler, resumed = make(range(1000), 1, 0), make(range(1000), 1, 0)
        loader = iter(loader_of(sampler))
        seen = list(itertools.islice(loader, batches))
        resumed.load_state_dict(sampler.state_dict())
        assert sorted(torch.cat(seen).tolist() + list(resumed)) == list(range(1000))


def test_a_samplers_repr_shows_its_settings():
    sampler = Unrepeated(range(5), 3, 1, seed=7)
    sampler.set_epoch(2)
    text = (
        "UnrepeatedDistributedSampler(num_replicas=3, rank=1, shuffle=True, seed=7, "
        "drop_last=False, epoch=2)"
    )
    assert repr(sampler) == text
    batches = swt.RecordingBatchSampler(sampler, 4)
    assert repr(batches) == f"RecordingBatchSampler({text}, batch_size=4, drop_last=False)"
