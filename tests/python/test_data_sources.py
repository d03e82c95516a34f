"""The files and other sources of a data set are compared, or are known not to be."""

import os
import queue
import sqlite3
import subprocess
from pathlib import Path

import numpy
import pyarrow.parquet
import pytest

from data_sets import (
    KINDS,
    NUMBERS,
    Computed,
    Stream,
    changed,
    file_each,
    large,
    likeness,
    one_rank,
    read_text,
    training,
)
from shardwise._identity import files, objects
from shardwise._identity.data import Likeness

__all__ = ["large", "one_rank"]  # These are fixtures.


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


def from_database():
    connection = sqlite3.connect(":memory:")
    return Computed(lambda index: connection.execute("select ?", [index]).fetchone())


def from_unnamed_files():
    Path("part0").write_text("0")
    return Computed(lambda index: read_text(f"part{index}"))


def from_files_that_compiled_code_opens():
    Path("vocabulary").touch()
    pyarrow.parquet.write_table(pyarrow.table({"a": [0]}), "part0")
    return Computed(lambda index: (read_text("vocabulary"), read_shard(f"part{index}")))


@pytest.mark.parametrize(
    "make, source",
    [
        (from_database, "the Connection in connection"),
        (from_unnamed_files, "/part0"),
        (lambda: Stream(queue.Queue()), "the Queue in source"),
        (from_files_that_compiled_code_opens, "/part0"),
        (lambda: Computed(lambda index: 1 / 0), "a source that it does not name"),
        (lambda: Computed(lambda index: "s3://key@bucket/a"), "an address that starts with s3:"),
        (lambda: Computed(lambda index: subprocess.call("true")), "another process"),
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


def write_shards(numbers, folder="."):
    for index, each in enumerate(numbers):
        pyarrow.parquet.write_table(pyarrow.table({"a": [each]}), f"{folder}/part-{index}.parquet")


def read_shard(path):
    return pyarrow.parquet.read_table(path, use_threads=False).to_pydict()


def by_suffix(numbers):
    write_shards(numbers)
    return Computed(lambda index: read_shard(f"part-{index}.parquet"))


def by_pattern(numbers):
    write_shards(numbers)
    return Computed(lambda index: index and read_shard("part-{}.parquet".format(index)))  # noqa: UP032


def by_environment(numbers):
    os.makedirs(os.environ["SHARDS"], exist_ok=True)
    write_shards(numbers, os.environ["SHARDS"])
    return Computed(
        lambda index: index and read_shard(os.environ["SHARDS"] + f"/part-{index}.parquet")
    )


def opened_for_update(numbers):
    numpy.array(numbers).tofile("tokens")
    return Computed(lambda index: numpy.memmap("tokens", int)[index])


def with_a_log_among_its_files(numbers):
    def read_and_log(index):
        with open("texts/log", "a") as log:
            return log.write("."), data[index]

    data = file_each(numbers)
    return Computed(read_and_log)


@pytest.mark.parametrize(
    "make", [by_suffix, by_pattern, by_environment, opened_for_update, with_a_log_among_its_files]
)
def test_a_change_to_a_late_file_is_noticed_however_its_path_is_made(make, large, monkeypatch):
    def with_vocabulary(data):
        return Computed(lambda index: (read_text("vocabulary"), data[index]))

    monkeypatch.setenv("SHARDS", "shards")
    Path("vocabulary").touch()
    record = training(data := with_vocabulary(make(NUMBERS))).record()
    data[1]
    assert likeness(with_vocabulary(make(NUMBERS)), record) == Likeness.SAME
    assert likeness(with_vocabulary(make(changed())), record) != Likeness.SAME


def test_other_files_in_the_working_folder_do_not_count_if_a_named_folder_has_that_kind(large):
    def make():
        return Computed(lambda index: read_text(os.path.join("texts", f"{index}.txt")))

    file_each(NUMBERS)
    record = training(make()).record()
    Path("notes.txt").touch()
    assert likeness(make(), record) == Likeness.SAME


def from_filled_queue(numbers):
    waiting = queue.SimpleQueue()
    for each in (*numbers, None):
        waiting.put(each)
    return Stream(iter(waiting.get, None))


def from_filled_database(numbers):
    database = sqlite3.connect("rows.db")
    with database:
        database.executescript("drop table if exists rows; create table rows (id)")
        database.executemany("insert into rows values (?)", zip(numbers))
    return Computed(lambda index: database.execute("select id from rows").fetchall()[index])


@pytest.mark.parametrize(
    "make, best",
    [(from_filled_queue, Likeness.SAME_OBJECTS), (from_filled_database, Likeness.SAME)],
)
def test_what_is_in_a_queue_or_a_database_of_this_machine_is_compared(make, best):
    record = training(make(NUMBERS)).record()
    assert likeness(make(NUMBERS), record) == best
    assert likeness(make(changed()), record) == Likeness.UNKNOWN
