"""Hashing a data set leaves it as it was, and all that it reads from."""

import ctypes
import io
import multiprocessing
import os
import pwd
import queue
import socket
import sqlite3
import sys
from pathlib import Path

import numpy
import pandas
import pyarrow.parquet
import pytest
import torch
import tqdm
from torch.utils.data import ChainDataset, IterableDataset

from data_sets import (
    Computed,
    Stream,
    one_rank,
    open_file,
    training,
)
from shardwise._identity import files, samples

__all__ = ["one_rank"]  # It is a fixture.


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


LIBC = ctypes.CDLL(None)


@pytest.mark.parametrize(
    "change",
    [
        lambda: LIBC.unlink(b"kept"),
        lambda: LIBC.rename(b"kept", b"other"),
        lambda: LIBC.truncate(b"kept", ctypes.c_long(0)),
        lambda: LIBC.creat(b"kept", 0o600),
        lambda: LIBC.write(LIBC.open(b"kept", os.O_RDWR), b"x", 1),
        lambda: LIBC.write(LIBC.open(b"kept", os.O_WRONLY | os.O_APPEND), b"x", 1),
        lambda: LIBC.system(b"rm kept"),
        lambda: os.unlink("kept", dir_fd=os.open(".", os.O_RDONLY)),
        lambda: pyarrow.parquet.write_table(pyarrow.table({"a": [0]}), "other"),
    ],
)
def test_compiled_code_changes_no_file(change):
    Path("kept").write_text("text")
    training(data := Computed(lambda index: change())).record()
    assert os.listdir() == ["kept"] and Path("kept").read_text() == "text"
    if os.fork() == 0:  # The data set does change something when it is really read.
        data[0]
        os._exit(0)
    os.wait()
    assert os.listdir() != ["kept"] or Path("kept").read_text() != "text"


@pytest.mark.parametrize("is_held", [True, False])
def test_a_database_that_is_a_queue_keeps_its_rows(is_held):
    def connect():
        return sqlite3.connect("queue.db", isolation_level=None)

    def take_from(database):
        return database.execute("delete from rows returning id").fetchall()

    (held := connect()).executescript("create table rows (id); insert into rows values (7)")
    data = Computed(
        (lambda index: take_from(held)) if is_held else lambda index: take_from(connect())
    )
    training(data).compare(training(data).record())
    assert data[0] == [(7,)]


def test_compiled_code_makes_no_connection():
    def connect(index):
        address = socket.AF_UNIX.to_bytes(2, sys.byteorder) + b"server\0"
        return LIBC.connect(LIBC.socket(socket.AF_UNIX, socket.SOCK_STREAM, 0), address, 9)

    with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as server:
        server.bind("server")
        server.listen()
        assert training(Computed(connect)).uncovered() == "a connection"
        with pytest.raises(BlockingIOError):
            server.accept()
        assert connect(0) == 0


def test_what_libraries_do_for_themselves_does_not_end_the_reading():
    def make(index):
        with multiprocessing.get_context("fork").Lock(), open(os.devnull, "w"):
            return pwd.getpwuid(0).pw_name, str(pandas.Timestamp(index, tz="Europe/Paris"))

    hashes, reading = samples.hash_samples(Computed(make))
    assert hashes.total is not None and reading.accesses == files.Accesses()
