"""The checksum of a data set follows the rows that it holds, and nothing else."""

import dataclasses
import enum
import os
import time

import datasets
import numpy
import pandas
import pytest
import torch
import transformers as hf
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from shardwise._identity.data import hash_data

NUMBERS = list(range(100, 170))


class Holding(torch.utils.data.Dataset):
    def __init__(self, rows, **more):
        self.rows, self.made_at, self.itself = rows, time.time(), self
        self.options = {"process": os.getpid(), "made_at": time.time()}
        vars(self).update(more)

    def __getitem__(self, index):
        raise AssertionError("a sample was taken")


class Computing(list):
    __getitem__ = __iter__ = Holding.__getitem__


@dataclasses.dataclass
class Features:
    input_ids: list


def table(numbers):
    columns = {"ids": [[1, each] for each in numbers], "text": list(map(str, numbers))}
    return datasets.Dataset.from_dict(columns | {"turns": [[{"role": "user"}]] * len(numbers)})


KINDS = {
    "dictionaries": lambda numbers: [{"ids": torch.tensor([1, each])} for each in numbers],
    "encodings": lambda numbers: [hf.BatchEncoding({"ids": [1, each]}) for each in numbers],
    "features": lambda numbers: [Features([1, each]) for each in numbers],
    "a list's subclass": Computing,
    "texts": lambda numbers: Holding([f"{each} is a/b" for each in numbers]),
    "files": lambda numbers: Holding([(f"/{time.time()}/{each}.png", 0) for each in numbers]),
    "near files": lambda numbers: Holding([f"{time.time()}/{each}.npy" for each in numbers]),
    "columns": lambda numbers: Holding(hf.BatchEncoding({"ids": [[each] for each in numbers]})),
    "an array": lambda numbers: Holding(numpy.array([numbers, numbers]).T),
    "an array of texts": lambda numbers: Holding(numpy.array(list(map(str, numbers)))),
    "tensors": lambda numbers: TensorDataset(torch.tensor(numbers, dtype=torch.bfloat16)),
    "a subset": lambda numbers: Subset(range(1000), numbers),
    "joined": lambda numbers: ConcatDataset([[0], Subset(numbers, range(len(numbers)))]),
    "a window": lambda numbers: Holding(torch.tensor(numbers).unfold(0, 2, 1)),
    "a frame": lambda numbers: Holding(pandas.DataFrame({"id": numbers, "text": "a"})),
    "a table": table,
    "a selection": lambda numbers: table(range(200)).select(numbers),
    "a transformed table": lambda numbers: table(numbers).with_transform(Holding.__getitem__),
}


@pytest.mark.parametrize("kind", KINDS)
def test_any_one_row_of_a_small_data_set_counts(kind):
    make = KINDS[kind]
    others = [[*NUMBERS[:place], 7, *NUMBERS[place + 1 :]] for place in (0, 1, 35, 69)]
    others += [NUMBERS[:-1], NUMBERS[::-1]]
    assert hash_data(make(NUMBERS)) == hash_data(make(NUMBERS))
    assert hash_data(make(NUMBERS)) not in [hash_data(make(each)) for each in others]


@pytest.mark.parametrize("make", [list, numpy.array, torch.tensor, table])
def test_the_end_of_a_large_data_set_counts(make):
    numbers = list(range(300_000))
    assert hash_data(make(numbers)) != hash_data(make(numbers[:-6000] + [0] * 6000))


def test_each_attribute_with_rows_has_a_checksum_under_its_name():
    first, second = (hash_data(Holding(NUMBERS, classes=list(each))) for each in ("ab", "ba"))
    assert {name for name, _ in first.items() ^ second.items()} == {"classes"}


def test_a_tables_storage_and_the_order_of_its_columns_do_not_count(tmp_path):
    whole = table(NUMBERS)
    whole.save_to_disk(tmp_path, num_shards=3)
    stored = datasets.load_from_disk(tmp_path).select_columns(whole.column_names[::-1])
    assert hash_data(stored) == hash_data(whole)


def test_what_is_random_or_changes_with_use_does_not_count():
    def make():
        generator = numpy.random.default_rng()
        return Holding(NUMBERS, generator=generator, net=torch.nn.Sequential(torch.nn.Linear(2, 2)))

    assert hash_data(make()) == hash_data(make())
    stream = table(NUMBERS).to_iterable_dataset(2).shuffle(1)
    before = hash_data(stream)
    stream.set_epoch(3)
    next(iter(stream))
    assert hash_data(stream) == before


@pytest.mark.parametrize(
    "odd",
    [
        *(
            [],
            [[]],
            (None,),
            numpy.array(1),
            numpy.array("a"),
            numpy.zeros((0, 2)),
            torch.tensor(1),
        ),
        *(torch.eye(2).to_sparse(), torch.ones(2, device="meta"), torch.ones(2, dtype=bool)),
        *(torch.ones(2, requires_grad=True), table([]), ["\udc80", b"\0"], iter(NUMBERS)),
        *(Features, enum.Enum("Split", "TRAIN"), range(3), {1, 2}),
    ],
)
def test_an_odd_member_does_not_hide_the_rows(odd):
    assert hash_data(Holding([1], odd=odd)) != hash_data(Holding([2], odd=odd))
