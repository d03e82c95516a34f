"""Messages, uneven collectives and further types: on arrays, and under PyTorch beside Gloo."""

import gc
import os
import signal
import threading
import weakref

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import nn
from torch.distributed import pipelining
from torch.testing import assert_close

import shardwise as sw
from ranks import on_ranks, wait_until
from shardwise.torch._backend.point_to_point import StagedCounts


def test_arrays_take_a_count_for_each_rank():
    @on_ranks(2)
    def _(rank):
        comm, counts = sw.Communicator(), [1, 2]
        own, whole = np.int16([[1], [2, 3]][rank]), np.zeros(3, np.int16)
        comm.all_gather_v(own, whole, counts)
        comm.reduce_scatter_v(whole, own, counts, op="prod")
        assert whole.tolist() == [1, 2, 3] and own.tolist() == [[1], [4, 9]][rank]
        comm.gather_v(own, *([whole, counts] if rank else []), root=1)
        comm.scatter_v(-whole if rank else None, own, counts if rank else [], root=1)
        assert own.tolist() == [[-1], [-4, -9]][rank]
        got = np.zeros(2 * counts[rank], np.int16)
        comm.all_to_all_v(np.int16([1, 2, 3]) + 10 * rank, got, counts, [counts[rank]] * 2)
        assert got.tolist() == [[1, 11], [2, 3, 12, 13]][rank]
        for wrong in ([1, 1], [3], [4, (1 << 64) - 1]):
            with pytest.raises(sw.ArgumentError, match="counts of recv .* add up to its 3"):
                comm.all_gather_v(own, whole, wrong)


def test_arrays_are_reduced_bitwise_and_with_a_scale():
    @on_ranks(2)
    def _(rank):
        comm = sw.Communicator()
        comm.all_reduce(bits := np.uint64([1 << 63 | 2 + rank]), op="xor")
        comm.all_reduce(flags := np.array([rank == 0, True]), op="and")
        comm.all_reduce(floats := np.float32([rank + 1]), scale=0.5)
        assert (bits.tolist(), flags.tolist(), floats.tolist()) == ([1], [False, True], [1.5])
        with pytest.raises(sw.ArgumentError, match="only a sum"):
            comm.all_reduce(floats, op="max", scale=2)


def test_an_exchange_runs_all_its_messages_together():
    @on_ranks(3)
    def _(rank):
        comm, got = sw.Communicator(), np.zeros((3, 50_000))
        sends = [(np.full(50_000, 10.0 * rank + peer), peer) for peer in range(3)]
        with pytest.raises(sw.ArgumentError, match="peer 3 is not"):
            comm.exchange(sends, [(got[0], 3)])
        comm.exchange(sends, [(got[peer], peer) for peer in range(3)])
        assert (got.T == [rank, 10 + rank, 20 + rank]).all()


def test_a_dropped_request_keeps_its_array_until_the_message_is_done():
    @on_ranks(2)
    def _(rank):
        comm, array = sw.Communicator(), np.full(1 << 20, 7.0 * (1 - rank))
        if rank == 1:
            comm.barrier()
            assert comm.irecv(array, 0, tag=3).wait() and (array == 7).all()
            assert comm.irecv(array, 0, tag=3).wait() and comm.irecv(array, 0, tag=4).wait()
            return
        watched = weakref.ref(array)
        assert not comm.isend(array, 1, tag=3).wait(0)
        del array
        gc.collect()
        assert watched() is not None
        comm.barrier()
        for tag in (3, 4):
            assert comm.isend(np.zeros(1 << 20), 1, tag=tag).wait()
        assert watched() is None


def test_ctrl_c_ends_a_close_that_waits_for_a_send():
    @on_ranks(2)
    def _(rank):
        comm, other = sw.Communicator(), sw.Communicator()
        if rank == 0:
            comm.isend(np.zeros(1), 1)
            signal.signal(signal.SIGINT, signal.default_int_handler)
            with pytest.raises(KeyboardInterrupt):
                threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
                comm.close()
                wait_until(lambda: False)
        other.barrier()


def test_groups_cost_no_thread_and_their_messages_one():
    def held():
        return np.array([len(os.listdir(f"/proc/self/{kind}")) for kind in ("task", "fd")])

    @on_ranks(4)
    def _(rank):
        dist.init_process_group("shardwise")
        threads = held()[0]
        groups = [dist.new_group() for _ in range(3)]
        before = held()
        assert before[0] == threads
        ends = [(peer, tag) for peer in range(4) if peer != rank for tag in range(12)]
        got = {end: torch.zeros(2) for end in ends}
        works = [dist.irecv(got[peer, tag], peer, groups[0], tag) for peer, tag in ends[::-1]]
        for peer, tag in ends:
            works.append(dist.isend(torch.Tensor([rank, tag]), peer, groups[0], tag))
        assert all(work.wait() for work in works)
        assert all(tensor.tolist() == list(end) for end, tensor in got.items())
        threads, descriptors = held() - before  # The store closes those of the joining meanwhile.
        assert threads == 1 and descriptors <= 0
        dist.destroy_process_group()


def test_a_message_may_be_strided_and_have_a_future():
    @on_ranks(2)
    def _(rank):
        dist.init_process_group("shardwise")
        values = torch.arange(6.0).view(2, 3)
        tensor = (values * (1 - rank)).T
        work = (dist.isend, dist.irecv)[rank](tensor, 1 - rank, tag=-5)
        assert_close(work.get_future().wait(), [values.T])
        assert work.is_completed() and work.is_success()


def test_both_ends_stage_the_same_messages_around_the_connection_of_the_gpus():
    @on_ranks(3)
    def _(rank):
        counts = StagedCounts()
        before = [{(0, 1): 2}, {(0, 1): 1, (2, 1): 1}, {}][rank]
        for pair, count in before.items():
            assert all(counts.is_next_staged(*pair) for _ in range(count))
        counts.agree(sw.Communicator())
        for pair, staged in {(0, 1): 2, (1, 0): 0, (2, 1): 1}.items():
            for number in range(before.get(pair, 0), 4) if rank in pair else ():
                assert counts.is_next_staged(*pair) == (number < staged)


def beside_gloo(size, run):
    """Checks that `run(rank, group)` returns the same tensors on both backends."""

    @on_ranks(size)
    def _(rank):
        dist.init_process_group("shardwise")
        ours, theirs = run(rank, dist.group.WORLD), run(rank, dist.new_group(backend="gloo"))
        assert len(ours) > 0 and all(each.any() for each in ours)
        assert_close(ours, theirs, rtol=0, atol=0)
        dist.barrier()
        dist.destroy_process_group()


@pytest.mark.parametrize("name", ["GPipe", "1F1B", "Interleaved1F1B"])
def test_a_pipeline_schedule_matches_gloo(name, monkeypatch):
    # PyTorch 2.9's greeting between stages sends an int64 to a float32, which aborts Gloo too.
    if torch.__version__ < "2.10":
        monkeypatch.setattr(pipelining.PipelineStage, "_get_init_p2p_neighbors_ops", lambda _: [])
    count = 6 if name.startswith("Interleaved") else 3

    def run(rank, group):
        torch.manual_seed(0)
        layers = [nn.Sequential(nn.Linear(64, 64), nn.Tanh()) for _ in range(count)]
        inputs, targets = torch.randn(2, 24, 64)
        stages = [
            pipelining.PipelineStage(layers[i], i, count, torch.device("cpu"), group=group)
            for i in range(rank, count, 3)
        ]
        kind = getattr(pipelining, f"Schedule{name}")
        schedule = kind(stages if count > 3 else stages[0], 6, loss_fn=nn.functional.mse_loss)
        for _ in range(2):
            schedule.step(*([inputs] if rank == 0 else []), target=targets if rank == 2 else None)
        return [each.grad for layer in layers[rank::3] for each in layer.parameters()]

    beside_gloo(3, run)


def test_expert_parallelism_matches_gloo():
    def run(rank, group):
        torch.manual_seed(rank)
        expert, tokens = nn.Linear(8, 8), torch.randn(5 + 40 * rank, 8, requires_grad=True)
        sent = torch.randint(3 - rank % 2, [len(tokens)]).bincount(minlength=3)
        dist.all_to_all_single(received := torch.empty_like(sent), sent, group=group)
        sent, received = sent.tolist(), received.tolist()
        routed = functional.all_to_all_single_autograd(tokens, received, sent, group)
        output = functional.all_to_all_single_autograd(expert(routed), sent, received, group)
        output.square().sum().backward()
        return [output.detach().clone(), tokens.grad, expert.weight.grad]

    beside_gloo(3, run)


def test_an_all_to_all_may_be_in_place_and_names_both_sides_of_a_wrong_split():
    @on_ranks(2)
    def _(rank):
        dist.init_process_group("shardwise")
        dist.all_to_all_single(both := torch.arange(2) + 10 * rank, both)
        assert both.tolist() == [rank, 10 + rank]
        for rows, words in [(None, "cannot share 3 rows"), ([1, 1], "do not give 3 rows")]:
            with pytest.raises(sw.ArgumentError, match=words):
                dist.all_to_all_single(torch.empty(3, 2), torch.ones(3, 2), rows, rows)
        with pytest.raises(
            sw.MismatchError, match="rank 1 sent 1 x f32 .* rank 0 expected 2 x f32"
        ):
            expected = [1, 2 - rank]
            dist.all_to_all_single(torch.empty(sum(expected)), torch.ones(2), expected, [1, 1])
            dist.barrier()
