"""`spawn`, and Ctrl-C."""

import os
import signal
import subprocess
import sys
import threading
import time
import traceback
from types import SimpleNamespace

import numpy as np
import pytest

import shardwise as sw
from ranks import is_alive, note_pid, noted_pids, on_ranks, wait_until

METHODS = pytest.mark.parametrize("method", ["spawn", "fork"])


@METHODS
def test_results_and_messages_of_any_size_arrive_whole(method):
    def give(rank, size):
        return bytes([rank + 1]) * size

    def complain(rank):
        if rank == 0:
            raise ValueError("x" * 2**20)

    assert sw.spawn(give, 2, (70_000,), start_method=method) == b"\1" * 70_000
    array = sw.spawn(lambda rank: np.full(25 << 20, rank + 1, np.float32), 2, start_method=method)
    assert array.nbytes == 100 << 20 and (array == 1).all()
    with pytest.raises(ValueError) as caught:
        sw.spawn(complain, 2, start_method=method)
    assert str(caught.value) == "x" * 2**20


def test_forking_after_cuda_is_refused_for_the_other_method(monkeypatch):
    torch = SimpleNamespace(cuda=SimpleNamespace(is_initialized=lambda: True))
    monkeypatch.setitem(sys.modules, "torch", torch)
    with pytest.raises(sw.OrderError, match='start_method="spawn"'):
        sw.spawn(abs, 2, start_method="fork")
    assert sw.spawn(abs, 2) == 0


@METHODS
def test_the_first_failure_is_raised_with_its_traceback(method, tmp_path):
    def culprit(rank):
        note_pid(tmp_path, rank)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        comm = sw.Communicator()
        if rank == 1:
            return {}["absent"]
        time.sleep(1000) if rank == 2 else comm.barrier()

    with pytest.raises(KeyError, match="absent") as caught:
        sw.spawn(culprit, 3, start_method=method, grace=0.1)
    text = "".join(traceback.format_exception(caught.value))
    assert "raised on rank 1" in text and 'return {}["absent"]' in text
    assert len(noted_pids(tmp_path)) == 3 and not any(map(is_alive, noted_pids(tmp_path)))


def test_what_cannot_be_raised_again_is_a_worker_error():
    class Odd(Exception):
        def __init__(self, one, two):
            super().__init__(f"{one} and {two}")

    def raise_odd(rank):
        raise Odd("this", "that")

    for message, body in [
        ("Odd: this and that", raise_odd),
        ("SystemExit: 3", lambda rank: sys.exit(3)),
        ("rank 0 exited with status 4", lambda rank: os._exit(4)),
        ("rank 0 was killed by signal 9", lambda rank: os.kill(os.getpid(), signal.SIGKILL)),
    ]:
        with pytest.raises(sw.WorkerError, match=message):
            on_ranks(1, body)
    with pytest.raises(sw.ArgumentError, match="workers must be from 1"):
        on_ranks(0, print)
    with pytest.raises(sw.ArgumentError, match="cannot be pickled"):
        sw.spawn(print, 1, (threading.Lock(),))


@METHODS
def test_works_with_no_main_file_and_with_busy_threads_as_in_a_notebook(method):
    cell = f"""
import dataclasses, threading, shardwise
def spin():
    while True: __import__("json").dumps(list(range(100)))
threading.Thread(target=spin, daemon=True).start()
@dataclasses.dataclass
class Result:
    size: int
def work(rank):
    print(f"from {{rank}}")
    return Result(shardwise.Communicator().size)
assert shardwise.spawn(work, 2, start_method="{method}") == Result(2)
"""
    done = subprocess.run([sys.executable], input=cell, text=True, capture_output=True, timeout=60)
    assert done.returncode == 0, done.stderr
    assert "from 0" in done.stdout and "from 1" in done.stdout


@METHODS
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_no_worker_outlives_a_parent_that_gets_a_signal(method, number, tmp_path):
    code = f"""
import pathlib, signal, sys, time, ranks, shardwise
signal.signal(signal.SIGINT, signal.default_int_handler)
def work(rank, folder):
    ranks.note_pid(folder, rank)
    time.sleep(1000)
shardwise.spawn(work, 2, (pathlib.Path(sys.argv[1]),), start_method="{method}")
"""
    command = [sys.executable, "-c", code, tmp_path]
    with subprocess.Popen(command, cwd=os.path.dirname(__file__), stderr=subprocess.PIPE) as parent:
        wait_until(lambda: len(noted_pids(tmp_path)) == 2)
        parent.send_signal(number)
        wait_until(lambda: not any(map(is_alive, noted_pids(tmp_path))))
        assert (b"KeyboardInterrupt" in parent.stderr.read()) == (number == signal.SIGINT)


@METHODS
@pytest.mark.parametrize(
    "number, has_handler, status",
    [
        (signal.SIGTERM, False, -signal.SIGTERM),
        (signal.SIGTERM, True, 0),
        (signal.SIGUSR1, False, 0),
    ],
)
def test_a_signal_to_the_parent_lets_the_workers_finish(
    method, number, has_handler, status, tmp_path
):
    code = f"""
import pathlib, signal, sys, time, ranks, shardwise
if {has_handler}:
    signal.signal({number}, lambda *_: print("handled"))
def work(rank, folder):
    signal.pthread_sigmask(signal.SIG_BLOCK, [{number}])
    ranks.note_pid(folder, rank)
    signal.sigwait([{number}])
    time.sleep(0.2)
    (folder / "finished" / str(rank)).touch()
before = signal.getsignal({number})
try:
    shardwise.spawn(work, 2, (pathlib.Path(sys.argv[1]),), start_method="{method}", grace=1000)
except shardwise.WorkerError as error:
    assert "stopped by SIGTERM" in str(error)
assert signal.getsignal({number}) is before
"""
    (tmp_path / "finished").mkdir()
    command = [sys.executable, "-c", code, tmp_path]
    settings = {"cwd": os.path.dirname(__file__), "stdout": subprocess.PIPE}
    with subprocess.Popen(command, **settings) as parent:
        wait_until(lambda: len(noted_pids(tmp_path)) == 2)
        parent.send_signal(number)
        assert parent.wait(60) == status
        assert sorted(os.listdir(tmp_path / "finished")) == ["0", "1"]
        assert (b"handled" in parent.stdout.read()) == has_handler


def test_a_handler_that_was_set_from_c_outlasts_spawn():
    code = """
import faulthandler, signal, shardwise
faulthandler.register(signal.SIGUSR1)
shardwise.spawn(abs, 1, start_method="fork")
signal.raise_signal(signal.SIGUSR1)
"""
    done = subprocess.run([sys.executable, "-c", code], stderr=subprocess.PIPE, check=True)
    assert b"most recent call first" in done.stderr


def wait_for_a_job(comm):
    return lambda: sw.Communicator(rank=0, size=2, job=f"alone {os.getpid()}", timeout=1e6)


def wait_for_a_collective(comm):
    return comm.barrier


def wait_for_a_stream(comm):
    stream = sw.Stream()
    return lambda: (comm.barrier(stream=stream), stream.wait())


def wait_for_an_engine(comm):
    engine = sw.Engine(comm, [sw.Param("w", np.ones(1, np.float32))], stage=3)
    return engine.gather_begin


def wait_for_a_remote_call(comm):
    rpc = sw.Rpc(comm, {"sleep": time.sleep}, timeout=1e6)
    return lambda: rpc.call("worker1", "sleep", 1000)


def wait_for_other_workers(comm):
    return sw.Rpc(comm, {}, timeout=1e6).shutdown


@pytest.mark.parametrize(
    "prepare", [f for name, f in list(globals().items()) if "wait_for" in name]
)
def test_ctrl_c_ends_a_wait(prepare):
    def body(rank):
        wait = prepare(sw.Communicator(timeout=1e6))
        if rank == 1:
            time.sleep(1000)
        threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            wait()
        raise InterruptedError

    with pytest.raises(InterruptedError):
        sw.spawn(body, 2, start_method="fork", grace=0)


def test_a_handler_that_raises_nothing_leaves_the_wait_alone(tmp_path):
    @on_ranks(2)
    def _(rank):
        comm = sw.Communicator()
        if rank == 0:
            signal.signal(signal.SIGALRM, lambda *_: (tmp_path / "handled").touch())
            signal.setitimer(signal.ITIMER_REAL, 0.1)
        else:
            wait_until((tmp_path / "handled").exists)
        comm.barrier()


@METHODS
def test_a_worker_ends_as_a_program_does(method, tmp_path):
    def work(rank):
        threading.Timer(0.2, (tmp_path / "late").touch).start()
        sys.exit(0)

    assert sw.spawn(work, 1, start_method=method) is None and (tmp_path / "late").exists()


def test_a_program_may_end_while_a_daemon_thread_is_in_the_library():
    code = """import shardwise, threading, time
def spin(comm):
    while True: comm.barrier()
threading.Thread(target=spin, args=[shardwise.Communicator()], daemon=True).start()
def wait(): shardwise.Communicator(rank=0, size=2, job=str(time.time()))
threading.Thread(target=wait, daemon=True).start()
time.sleep(0.1)"""
    subprocess.run([sys.executable, "-c", code], check=True, timeout=60)
