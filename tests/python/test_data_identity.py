"""What a snapshot stores about a data set tells it from others, and leaves it as it was.

As a script it prints the record of each kind of data set, or the verdicts on such records.
"""

import argparse
import dataclasses
import functools
import io
import json
import operator
import os
import queue
import random
import re
import sqlite3
import subprocess
import sys
import time
import types
from pathlib import Path

import datasets
import numpy
import pandas
import pyarrow.parquet
import pytest
import torch
import torchvision
import tqdm
import transformers as hf
from PIL import Image
from torch.utils.data import ChainDataset, Dataset, IterableDataset, Subset, TensorDataset

from shardwise._identity import data as identity
from shardwise._identity import files, generators, objects, samples
from shardwise._identity.data import Likeness
from tiny_models import save_llama

NUMBERS = list(range(70))


@pytest.fixture(autouse=True)
def one_rank(monkeypatch, tmp_path):
    monkeypatch.setattr(identity, "gather_object", list)
    monkeypatch.setattr(samples, "_READING_SECONDS", 60)
    monkeypatch.setattr(samples, "_REREADING_SECONDS", 60)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def large(one_rank, monkeypatch):
    """There is time for only the first sample of any data set."""
    monkeypatch.setattr(samples, "_MOST_SAMPLES", 1)


def training(data, collator=None):
    args = types.SimpleNamespace(process_index=0, world_size=1, output_dir="out")
    return identity.TrainingData(data, collator, args)


def likeness(data, record):
    return training(data).compare(record).likeness


def changed(place=69):
    return [*NUMBERS[:place], 200, *NUMBERS[place + 1 :]]


class Stream(IterableDataset):
    def __init__(self, source):
        self.source = source

    def __iter__(self):
        return iter(self.source)


class Computed(Dataset):
    def __init__(self, make):
        self.make = make

    def __len__(self):
        return len(NUMBERS)

    def __getitem__(self, index):
        return self.make(index)


@dataclasses.dataclass(slots=True)
class Features:
    ids: list[int]


def table(numbers):
    return datasets.Dataset.from_dict({"ids": [[1, each] for each in numbers]})


def rows(numbers):
    yield from ({"ids": each} for each in numbers)


def json_lines(numbers, **options):
    Path("rows.jsonl").write_text("".join(f"{json.dumps(each)}\n" for each in rows(numbers)))
    return datasets.load_dataset(
        "json", data_files="rows.jsonl", split="train", cache_dir="cache", **options
    )


def read_text(path):
    return Path(path).read_text()


def file_each(numbers):
    os.makedirs("texts", exist_ok=True)
    for index, each in enumerate(numbers):
        Path(f"texts/{index}.txt").write_text(str(each))
    return Computed(lambda index: read_text(f"texts/{index}.txt"))


def images(numbers):
    os.makedirs("images/a", exist_ok=True)
    for index, each in enumerate(numbers):
        Image.new("L", (4, 4), each).save(f"images/a/{index:02}.png")
    return torchvision.datasets.ImageFolder("images", torchvision.transforms.RandomCrop(2))


def mapped(numbers):
    numpy.array(numbers).tofile("tokens.bin")
    return Subset(numpy.memmap("tokens.bin", int, "r"), range(len(numbers)))


def open_file(numbers):
    Path("lines.txt").write_text("\n".join(map(str, numbers)))
    return Stream(open("lines.txt"))


def by_global(numbers):
    globals()["SOURCE"] = numbers
    return Computed(lambda index: SOURCE[index])  # noqa: F821


def from_frame(numbers):
    frame, digits = (
        pandas.DataFrame({"text": list(map(str, numbers)), "id": numbers}),
        re.compile(r"\d"),
    )
    return Computed(lambda index: digits.findall(frame.iloc[index]["text"]))


KINDS = {
    "list": lambda numbers: [{"text": f"é{each}", "tags": {"a", "b", "c"}} for each in numbers],
    "arrays": lambda numbers: [{"x": numpy.full((2, 2), each).T} for each in numbers],
    "tensors": lambda numbers: TensorDataset(torch.tensor(numbers).bfloat16()),
    "objects": lambda numbers: [Features([each]) for each in numbers],
    "subset": lambda numbers: Subset(range(300), numbers),
    "closure": lambda numbers: Computed(lambda index: numbers[index]),
    "partial": lambda numbers: Computed(functools.partial(list.__getitem__, numbers)),
    "global": by_global,
    "frame": from_frame,
    "long list": lambda numbers: [{"text": f"text {each}"} for each in [0] * 1000 + numbers],
    "table": table,
    "shuffled table": lambda numbers: table(numbers).map(dict).shuffle(1).with_format("torch"),
    "loaded table": json_lines,
    "stream": Stream,
    "streamed table": lambda numbers: table(numbers).to_iterable_dataset(2).shuffle(1).map(dict),
    "streamed file": lambda numbers: json_lines(numbers, streaming=True),
    "streamed function": lambda numbers: datasets.IterableDataset.from_generator(
        functools.partial(rows, numbers)
    ),
    "a file each": file_each,
    "images": images,
    "mapped file": mapped,
    "iterator": lambda numbers: Stream(iter(numbers)),
    "generator": lambda numbers: Stream(each + 1 for each in numbers),
    "open file": open_file,
}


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


@pytest.mark.parametrize("kind", ["mapped file", "loaded table"])
def test_a_large_mapped_file_is_known_by_its_name_size_and_time(kind, large, monkeypatch):
    monkeypatch.setattr(objects, "_MOST_HASHED_BYTES", 100)
    monkeypatch.setattr(files, "_MOST_READ_BYTES", 100)
    data = KINDS[kind](NUMBERS)
    record = training(data).record()
    assert likeness(data, record) == Likeness.SAME
    os.utime(data.cache_files[0]["filename"] if kind == "loaded table" else "tokens.bin", (1, 1))
    assert likeness(data, record) == Likeness.SAME_OBJECTS


def test_many_mapped_shards_are_not_read(large):
    """Together they have 40 GB, all of it holes."""

    def make():
        shards = [numpy.memmap(f"{each}.bin", numpy.uint8, "r") for each in range(200)]
        return Computed(lambda index: shards[index][0])

    for each in range(200):
        with open(f"{each}.bin", "wb") as shard:
            shard.truncate(200_000_000)
    found = objects.Fingerprint(make())
    assert (
        len(found.held_files) == 199 and found.attributes == objects.Fingerprint(make()).attributes
    )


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


def test_a_stream_that_can_be_read_only_once_keeps_its_samples():
    class Draining:
        def __init__(self, source):
            self.source = source

        def __iter__(self):
            while self.source:
                yield self.source.pop(0)

    class FromQueue(Stream):
        def __iter__(self):
            return iter(self.source.get_nowait, None)

    lines, waiting = ["a\n", "b\n"], queue.Queue()
    for each in (*lines, None):
        waiting.put(each)
    enclosed = iter(lines)

    class FromClosure(IterableDataset):
        def __iter__(self):
            return enclosed

    file, chain = Stream(io.StringIO("a\nb\n")), ChainDataset([Stream(iter(lines))])
    for data in (file, chain, FromQueue(waiting), FromClosure(), Draining(list(lines))):
        training(data).compare(training(data).record())
        assert list(iter(data)) == lines


def test_a_data_set_that_changes_as_it_is_read_stays_as_it_was():
    class Changing(IterableDataset):
        def __init__(self):
            self.seen, self.rows, self.order = set(), [{"ids": [0]}, {"ids": [1]}], numpy.arange(2)

        def __iter__(self):
            self.order[:] = self.order[::-1].copy()
            for index in set(self.order) - self.seen:
                self.seen.add(index)
                self.rows[index]["ids"] += [self.order[0]]
                yield self.rows[index]

    def taken_from_disk():
        yield Path("next.txt").read_text()
        os.remove("next.txt")

    Path("next.txt").write_text("text")
    texts = ["x" * 9000, "y" * 9000]
    for data, expected in [
        (Changing(), [{"ids": [0, 1]}, {"ids": [1, 1]}]),
        (Stream(taken_from_disk()), ["text"]),
        (open_file(texts), [texts[0] + "\n", texts[1]]),
    ]:
        training(data).compare(training(data).record())
        assert list(data) == expected


def test_reading_leaves_shared_memory_as_it_was_and_no_lock_taken():
    def lock_and_count(index):
        tqdm.tqdm.get_lock().acquire()
        counts[index] += 1

    lock = tqdm.tqdm.get_lock().mp_lock
    for size in (70, 70_000):
        counts = torch.zeros(size).share_memory_()
        training(Computed(lock_and_count)).record()
        assert not counts.any() and lock.acquire(block=False)
        lock.release()


def test_a_named_pipe_keeps_its_samples():
    os.mkfifo("pipe")
    with open(os.open("pipe", os.O_RDWR | os.O_NONBLOCK), "r+b", buffering=0) as pipe:
        pipe.write(b"a\n")
        assert (
            training(Computed(lambda index: open("pipe").readline())).uncovered().endswith("pipe")
        )
        assert pipe.read(9) == b"a\n"


def from_database():
    connection = sqlite3.connect(":memory:")
    return Computed(lambda index: connection.execute("select ?", [index]).fetchone())


def from_unnamed_files():
    Path("0.txt").write_text("0")
    return Computed(lambda index: read_text(f"{index}.txt"))


def from_files_that_compiled_code_opens():
    pyarrow.parquet.write_table(pyarrow.table({"a": [0]}), "0.parquet")
    return Computed(lambda index: pyarrow.parquet.read_table(f"{index}.parquet").to_pydict())


@pytest.mark.parametrize(
    "make, source",
    [
        (from_database, "the Connection in connection"),
        (from_unnamed_files, "0.txt"),
        (lambda: Stream(queue.Queue()), "the Queue in source"),
        (from_files_that_compiled_code_opens, "a source that it does not name"),
        (lambda: Computed(lambda index: "s3://key@bucket/a"), "an address that starts with s3:"),
        (lambda: Computed(lambda index: subprocess.call("true")), "a connection or a process"),
        (lambda: file_each(NUMBERS), "more than 50 files"),
    ],
)
def test_a_source_that_no_hash_covers_is_never_called_the_same(make, source, large, monkeypatch):
    monkeypatch.setattr(files, "MOST_FILES", 50)
    assert training(make()).uncovered().endswith(source)
    assert likeness(make(), training(make()).record()) == Likeness.SAME_OBJECTS


def test_a_commit_on_the_hub_cannot_change(large):
    def make(commit):
        shards = [f"hf://datasets/a/b@{commit * 40}/0.parquet"]
        return Computed(lambda index: subprocess.call(["true", *shards]))

    record = training(make("a")).record()
    assert [likeness(make(each), record) for each in "ab"] == [Likeness.SAME, Likeness.UNKNOWN]


def test_the_files_that_a_training_writes_do_not_make_its_data_another(large):
    def logged(index):
        with open("reads.log", "a") as log:
            return log.write(".")

    data = Computed(lambda index: len({"output": "out", "log": "train.log"}))
    records = [training(each).record() for each in (Computed(logged), data)]
    assert not os.path.exists("reads.log")
    logged(0)
    os.makedirs("out/checkpoint-1")
    Path("out/checkpoint-1/weights").touch()
    assert likeness(Computed(logged), records[0]) == likeness(data, records[1]) == Likeness.SAME
    Path("train.log").touch()
    assert likeness(data, records[1]) == Likeness.SAME_OBJECTS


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
