"""What a snapshot stores about a data set tells it from others.

As a script it prints the record of each kind of data set, or the verdicts on such records.
"""

import argparse
import functools
import json
import operator
import os
import random
import subprocess
import sys
import time
import types

import numpy
import pytest
import torch
import transformers as hf
from torch.utils.data import Subset

from data_sets import (
    KINDS,
    NUMBERS,
    Computed,
    Stream,
    changed,
    large,
    likeness,
    one_rank,
    training,
)
from shardwise._identity import data as identity
from shardwise._identity import generators, samples
from shardwise._identity.data import Likeness
from tiny_models import save_llama

__all__ = ["large", "one_rank"]  # These are fixtures.


@pytest.mark.parametrize("size", ["one_rank", "large"])
@pytest.mark.parametrize("kind", KINDS)
def test_any_one_sample_that_differs_is_noticed(kind, size, request):
    request.getfixturevalue(size)
    make = KINDS[kind]
    record = training(make(NUMBERS)).record()
    assert likeness(make(NUMBERS), record) == Likeness.SAME
    for place in (0, 1, 35, 69):
        assert likeness(make(changed(place)), record) in (Likeness.OTHER, Likeness.OTHER_FILES)


def test_another_process_finds_the_same_data():
    def run(hash_seed, given):
        settings = {**os.environ, "PYTHONHASHSEED": hash_seed}
        return subprocess.check_output([sys.executable, __file__], input=given, env=settings)

    assert json.loads(run("2", run("1", b""))) == dict.fromkeys(KINDS, [Likeness.SAME, ""])


class Scaled(Computed):
    def __init__(self, **attributes):
        vars(self).update(attributes)

    def __getitem__(self, index):
        return index * self.factor


def test_an_attribute_matters_only_if_the_samples_cannot_decide(monkeypatch):
    assert likeness(Scaled(factor=1), training(Scaled(factor=True)).record()) == Likeness.SAME
    monkeypatch.setattr(samples, "_MOST_SAMPLES", 1)
    verdict = training(Scaled(factor=2)).compare(training(Scaled(factor=1)).record())
    assert verdict == (Likeness.UNKNOWN, "its data set differed in factor")


def test_an_attribute_matters_only_if_code_may_use_it(large, monkeypatch):
    class Configured(Scaled):
        def __getitem__(self, index):
            return self.scale(index)

        @functools.cache  # noqa: B019
        def scale(self, index):
            return index * self.args.factor

    class Reflecting(Scaled):
        def __getitem__(self, index):
            return index * getattr(self.args, self.key)

    def make(kind, factor):
        monkeypatch.setitem(globals(), "factor", now := time.monotonic())
        return kind(args=argparse.Namespace(factor=factor, tags=[now]), started=now, key="factor")

    record = training(make(Configured, 1)).record()
    assert likeness(make(Configured, 1), record) == Likeness.SAME
    assert likeness(make(Configured, 2), record) == Likeness.UNKNOWN
    first, second = (Reflecting(args=argparse.Namespace(a=each), key="a") for each in (1, 2))
    assert likeness(second, training(first).record()) == Likeness.UNKNOWN


def test_options_that_only_a_library_reads_count(large):
    factor_of = operator.attrgetter("factor")

    class PassingOptions(Scaled):
        def __getitem__(self, index):
            return index * factor_of(self.args)

    class PassingItself(Scaled):
        def __getitem__(self, index):
            return index * factor_of(self)

    for kind in (PassingOptions, PassingItself):
        first, second = (kind(factor=n, args=argparse.Namespace(factor=n)) for n in (1, 2))
        record = training(first).record()
        assert [likeness(each, record) for each in (first, second)] == [
            Likeness.SAME,
            Likeness.UNKNOWN,
        ]


LIBRARY = """
class Scaling:
    def __init__(self, args):
        self.args = args

    def __call__(self, index):
        return index * self.args.factor

def scaling(args):
    return lambda index: index * args.factor
"""


@pytest.mark.parametrize("holder", ["Scaling", "scaling"])
def test_options_that_only_a_library_holds_count(holder, large, monkeypatch):
    class Options:
        def __init__(self, factor):
            self.factor = factor

    class OwnData(Options):
        def __getitem__(self, index):
            return index

    library = types.ModuleType("library")
    library.__file__ = "/site-packages/library.py"
    exec(compile(LIBRARY, library.__file__, "exec"), vars(library))
    monkeypatch.setitem(sys.modules, "library", library)
    for kind in (argparse.Namespace, Options, OwnData):
        first, second = (Computed(vars(library)[holder](kind(factor=n))) for n in (1, 2))
        record = training(first).record()
        assert likeness(first, record) == Likeness.SAME
        assert likeness(second, record) == Likeness.UNKNOWN


def test_a_library_that_only_takes_samples_makes_no_attribute_count(large):
    def make():
        return Subset(Scaled(factor=1, started=time.monotonic()), range(9))

    assert likeness(make(), training(make()).record()) == Likeness.SAME


def test_the_settings_of_a_collator_and_its_tokenizer_count(tmp_path):
    def collator(multiple=8, **settings):
        tokenizer = hf.AutoTokenizer.from_pretrained(tmp_path, **settings)
        return hf.DataCollatorWithPadding(tokenizer, pad_to_multiple_of=multiple)

    save_llama(tmp_path)
    record = training(NUMBERS, used := collator()).record()
    used.tokenizer("text", truncation=True, max_length=3)
    assert training(NUMBERS, used).compare(record).likeness == Likeness.SAME
    for other in (collator(4), collator(model_max_length=3)):
        assert training(NUMBERS, other).compare(record).likeness == Likeness.UNKNOWN


def test_other_code_is_noticed(large):
    record = training(Computed(lambda index: index * 2)).record()
    assert likeness(Computed(lambda index: index * 2), record) == Likeness.SAME
    assert likeness(Computed(lambda index: index * 3), record) == Likeness.UNKNOWN
    assert likeness(Computed(lambda index: index**2), record) == Likeness.UNKNOWN


GENERATORS = {
    "python": (random.Random, lambda own: own.random()),
    "numpy": (numpy.random.default_rng, lambda own: own.random()),
    "legacy": (numpy.random.RandomState, lambda own: own.random()),
    "torch": (
        lambda seed: torch.Generator().manual_seed(seed),
        lambda own: torch.rand((), generator=own).item(),
    ),
}


@pytest.mark.parametrize("kind", GENERATORS)
def test_samples_from_a_generator_are_known_by_its_seed_and_do_not_use_it_up(kind):
    seeded, draw = GENERATORS[kind]

    def make(seed):
        own = seeded(seed)
        return Computed(lambda index: draw(own))

    record = training(data := make(1)).record()
    assert likeness(data, record) == Likeness.SAME and data[0] == draw(seeded(1))
    assert likeness(make(2), record) == Likeness.OTHER
    if kind != "torch":
        assert likeness(make(None), training(make(None)).record()) == Likeness.SAME


def test_a_seed_of_the_programs_is_told_from_one_of_the_systems():
    seeds = [*range(50), 2**40, 2**200, 0.5, "a text", b"bytes"]
    assert not any(generators.is_unseeded(random.Random(each)) for each in seeds)
    assert all(generators.is_unseeded(random.Random()) for _ in seeds)


def test_random_changes_neither_hide_other_data_nor_use_up_the_generators():
    def make(labels):
        own, draw = numpy.random.default_rng(), random.random
        return Computed(lambda index: (own.random(), labels[index] + torch.rand(()) + draw()))

    state = torch.get_rng_state()
    record = training(make(NUMBERS)).record()
    assert torch.equal(torch.get_rng_state(), state)
    random.random()
    assert likeness(make(NUMBERS), record) == Likeness.SAME
    assert likeness(make(changed()), record) == Likeness.OTHER


def test_a_stream_that_is_longer_is_another():
    record = training(Stream(range(9))).record()
    assert {likeness(Stream(range(each)), record) for each in (8, 10)} == {Likeness.OTHER}


def test_the_samples_that_are_read_lie_all_over_the_data_set(monkeypatch):
    monkeypatch.setattr(samples, "_MOST_SAMPLES", 50)
    numbers = numpy.arange(100_000)
    saved, _ = samples.hash_samples(numbers)
    assert saved.count == 50 and samples.has_samples(numbers, saved)
    for tenth in range(10):
        other = numpy.where(numbers // 10_000 == tenth, -1, numbers)
        assert samples.has_samples(other, saved) is False


def test_a_sample_that_takes_too_long_is_not_waited_for(monkeypatch):
    monkeypatch.setattr(samples, "_READING_SECONDS", 0.01)
    slow = Computed(lambda index: time.sleep(0.1))
    assert likeness(slow, training(slow).record()) == Likeness.SAME
    monkeypatch.setattr(samples, "_REREADING_SECONDS", 0.01)
    stuck = Computed(lambda index: time.sleep(10_000))
    assert likeness(stuck, training(stuck).record()) == Likeness.SAME_OBJECTS


def test_data_that_only_the_programs_own_loader_can_read_is_known_by_its_contents():
    record = training({"by": [1], "name": [2]}).record()
    assert likeness({"by": [1], "name": [2]}, record) == Likeness.SAME_OBJECTS
    assert likeness({"by": [1], "name": [3]}, record) == Likeness.OTHER


def test_data_that_contains_itself_is_hashed(large):
    def make(number):
        loop = [number]
        loop += [loop, data := Computed(lambda index: len(loop))]
        return data

    record = training(make(1)).record()
    assert [likeness(make(each), record) for each in (1, 2)] == [Likeness.SAME, Likeness.OTHER]


if __name__ == "__main__":
    identity.gather_object, samples._READING_SECONDS, samples._MOST_SAMPLES = list, 60, 1
    records = json.loads(sys.stdin.read() or "{}")
    results = {}
    for name, make in KINDS.items():
        own = training(make(NUMBERS))
        results[name] = own.compare(records[name]) if records else own.record()
    print(json.dumps(results))
