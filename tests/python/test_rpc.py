import math
import operator
import threading
import time
import traceback

import pytest

import shardwise as sw
from ranks import on_ranks


def test_calls_carry_objects_and_nest():
    def bounce(depth):
        rpc, caller = sw.Rpc.request().rpc, sw.Rpc.request().caller
        return [rpc.name] + (rpc.call(caller, "bounce", depth - 1) if depth else [])

    @on_ranks(2)
    def _(rank):
        with sw.Rpc(sw.Communicator(), {"bounce": bounce}, name="ab"[rank], threads=2) as rpc:
            assert rpc.workers == ["a", "b"]
            futures = [rpc.start("b", "bounce", 2) for _ in range(8 if rank == 0 else 0)]
            assert all(future.result() == future.result() == ["b", "a", "b"] for future in futures)
            rpc.barrier("done")


def test_a_worker_that_only_serves_can_outlast_the_timeout_in_its_block():
    @on_ranks(2)
    def _(rank):
        with sw.Rpc(sw.Communicator(), {"add": operator.add}, timeout=0.05) as rpc:
            if rank == 0:
                time.sleep(0.5)
                assert rpc.call("worker1", "add", 1, 2, timeout=30) == 3
            rpc.shutdown(math.inf)


def test_failures_reach_the_caller_and_the_callee_goes_on():
    @on_ranks(2)
    def _(rank):
        gate = threading.Event()
        functions = {"divide": operator.truediv, "wait": gate.wait, "open": gate.set}
        with sw.Rpc(sw.Communicator(), functions) as rpc:
            if rank == 1:
                return
            with pytest.raises(ZeroDivisionError) as caught:
                rpc.call("worker1", "divide", 1, 0)
            assert "raised on worker1" in "".join(traceback.format_exception(caught.value))
            with pytest.raises(sw.Error, match="absent"):
                rpc.call("worker1", "absent")
            absent = rpc.start("worker1", "absent")
            assert absent.wait()
            with pytest.raises(sw.ArgumentError, match="absent"):
                absent.result()
            with pytest.raises(sw.DeadlineError):
                rpc.call("worker1", "wait", timeout=0.05)
            waiting = rpc.start("worker1", "wait")
            assert not waiting.wait(0.01)
            rpc.call("worker1", "open")
            assert waiting.result() is True and rpc.call("worker1", "divide", 1, 2) == 0.5
