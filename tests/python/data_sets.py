"""Many kinds of data set, and what the tests of their identity need to compare them."""

import dataclasses
import functools
import json
import os
import re
import types
from pathlib import Path

import datasets
import numpy
import pandas
import pytest
import torch
import torchvision
from PIL import Image
from torch.utils.data import Dataset, IterableDataset, Subset, TensorDataset

from shardwise._identity import data as identity
from shardwise._identity import samples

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
