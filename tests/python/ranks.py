"""Real processes for the tests. A failed assertion in any of them fails the test."""

import ctypes
import multiprocessing
import os
import time

import shardwise


def on_ranks(count, body=None):
    """Runs `body(rank)` at once, also as a decorator, and returns rank 0's value."""
    if body is None:
        return lambda body: on_ranks(count, body)

    def run(rank):
        # All ranks share the first GPU, which NCCL allows if it takes them for different machines.
        os.environ["NCCL_HOSTID"] = f"rank {rank}"
        return body(rank)

    return shardwise.spawn(run, count, start_method="fork")


def on_two_machines(body, port, **environment):
    """Forks a rank into each, with the variables of torchrun. Returns their exit statuses."""

    def enter(rank):
        with open(f"/run/netns/m{rank}") as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
        os.environ.pop("GLOO_SOCKET_IFNAME")
        os.environ.update(RANK=str(rank), WORLD_SIZE="2", LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")
        os.environ.update(MASTER_ADDR="m0", MASTER_PORT=str(port), **environment)
        body(rank)

    context = multiprocessing.get_context("fork")
    ranks = [context.Process(target=enter, args=[rank]) for rank in range(2)]
    for action in (context.Process.start, context.Process.join):
        for rank in ranks:
            action(rank)
    return [rank.exitcode for rank in ranks]


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def is_alive(pid):
    try:
        with open(f"/proc/{pid}/stat") as stat:
            return stat.read().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def note_pid(folder, rank):
    (folder / f"{rank}.draft").write_text(str(os.getpid()))
    (folder / f"{rank}.draft").rename(folder / f"{rank}.pid")


def noted_pids(folder):
    return [int(path.read_text()) for path in folder.glob("*.pid")]
