"""The backend "shardwise" of torch.distributed."""

import datetime
import os
import socket
import subprocess
import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import shardwise
from ranks import on_ranks, wait_until
from training import ANY_DEVICE, DEVICE, Net, adamw, seeded, train

Op = dist.ReduceOp
# Older releases of PyTorch have these under their first names.
all_gather_single = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
reduce_scatter_single = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


def in_group(size, **options):
    def run(body):
        def joined(rank):
            dist.init_process_group("shardwise", **options)
            body(rank)
            dist.destroy_process_group()

        on_ranks(size, joined)

    return run


def trained_plainly(size, **how):
    plain = seeded(Net)
    train(plain, adamw(plain), range(size), **how)
    return plain


def clip(model, _):
    nn.utils.clip_grad_norm_(model.parameters(), 0.5)


LAYOUTS = {
    "plain": lambda t: t.clone(),
    "transposed": lambda t: t.T.contiguous().T,
    "strided": lambda t: t.repeat_interleave(2, 1)[:, ::2],
    "offset": lambda t: torch.cat([t, t])[len(t) :],
    "negated": lambda t: torch._neg_view(-t),
    "conjugated": lambda t: (t + 0j).conj(),
    "parameter": lambda t: nn.Parameter(t.clone()),
    "inference": lambda t: torch.inference_mode()(torch.clone)(t),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("is_async", [False, True])
def test_collectives_take_tensors_however_they_lie_in_memory(layout, is_async):
    inputs, lay = torch.arange(3 * 6 * 2.0).view(3, 6, 2), LAYOUTS[layout]

    def check(expected, call, shape=None):
        output = lay(torch.zeros(expected.shape) if shape is None else shape)
        work = call(output, async_op=is_async)
        if is_async:
            assert work.wait() and work.is_completed()
        assert_close(output.detach(), expected, check_dtype=False)

    if layout == "conjugated":  # PyTorch's wrappers refuse them for most calls.

        @in_group(3)
        def _(rank):
            tensor = (inputs[rank] * (1 + 1j)).conj()
            dist.group.WORLD.allreduce([tensor]).wait()
            assert_close(tensor, inputs.sum(0) * (1 - 1j))

        return

    @in_group(3)
    def _(rank):
        own, total, rows = inputs[rank], inputs.sum(0), slice(2 * rank, 2 * rank + 2)
        check(total, dist.all_reduce, own)
        check(inputs[1], lambda t, **how: dist.broadcast(t, 1, **how), own)
        check(total if rank == 2 else own, lambda t, **how: dist.reduce(t, 2, **how), own)
        check(inputs.flatten(0, 1), lambda t, **how: all_gather_single(t, lay(own), **how))
        check(total[rows], lambda t, **how: reduce_scatter_single(t, lay(own), **how))
        check(total[rows], lambda t, **how: dist.reduce_scatter(t, list(lay(own).chunk(3)), **how))
        check(
            inputs[:, rows].flatten(0, 1),
            lambda t, **how: dist.all_to_all_single(t, lay(own), **how),
        )
        parts = [lay(each) for each in inputs] if rank == 1 else None
        check(own, lambda t, **how: dist.scatter(t, parts, 1, **how))
        outputs = [lay(torch.zeros(6, 2)) for _ in range(3)]
        dist.gather(lay(own), outputs if rank == 0 else None, 0)
        assert_close(torch.stack(outputs), inputs * (rank == 0))
        dist.all_gather(outputs, lay(own))
        assert_close(torch.stack(outputs), inputs)


def test_reductions_take_every_type_and_operation():
    floats = [torch.float64, torch.bfloat16, torch.float16, torch.float8_e4m3fn]
    integers = [torch.int8, torch.uint8, torch.int16, torch.uint16, torch.int32, torch.int64]
    inputs = torch.tensor([[1, 2, 0, 3], [1, 4, 2, 1]])
    arithmetic = {
        Op.SUM: [2, 6, 2, 4],
        Op.AVG: [1, 3, 1, 2],
        Op.PRODUCT: [1, 8, 0, 3],
        Op.MIN: [1, 2, 0, 1],
        Op.MAX: [1, 4, 2, 3],
    }
    bitwise = {Op.BAND: [1, 0, 0, 1], Op.BOR: [1, 6, 2, 3], Op.BXOR: [0, 6, 2, 2]}

    @in_group(2)
    def _(rank):
        for dtype in floats + integers:
            for op, expected in (arithmetic if dtype in floats else arithmetic | bitwise).items():
                tensor, half = inputs[rank].to(dtype, copy=True), torch.empty(2, dtype=dtype)
                reduce_scatter_single(half, tensor, op)
                dist.all_reduce(tensor, op)
                assert tensor.tolist() == expected and half.tolist() == expected[2 * rank :][:2]
        for op, expected in {Op.SUM: [True, True, False], Op.PRODUCT: [True, False, False]}.items():
            dist.all_reduce(flags := torch.tensor([True, rank == 0, False]), op)
            assert flags.tolist() == expected
        dist.all_reduce(scalar := torch.tensor(rank + 1.0), dist._make_nccl_premul_sum(2.0))
        dist.all_reduce(number := torch.tensor([rank + 1j]))
        dist.all_reduce(torch.empty(0, 3))
        assert scalar == 6 and number == 1 + 2j
        for tensor in (torch.empty(1, device="meta"), torch.eye(2).to_sparse_csr()):
            with pytest.raises(shardwise.ArgumentError, match="meta|layout"):
                dist.all_reduce(tensor)


def test_lists_may_have_uneven_sizes():
    @in_group(3)
    def _(rank):
        outputs = [torch.empty(size) for size in range(3)]
        dist.all_gather(outputs, torch.full([rank], float(rank)))
        assert torch.cat(outputs).tolist() == [1, 2, 2]
        dist.reduce_scatter(own := torch.empty(rank), outputs)
        assert own.tolist() == [3 * rank] * rank
        received = torch.empty(3 * rank)
        dist.all_to_all_single(
            received, torch.tensor([1.0, 2, 3]) + 10 * rank, [rank] * 3, [0, 1, 2]
        )
        assert received.tolist() == [[], [1, 11, 21], [2, 3, 12, 13, 22, 23]][rank]


def test_sends_and_receives_do_not_hold_each_other_up():
    @in_group(3)
    def _(rank):
        after, before = (rank + 1) % 3, (rank - 1) % 3
        sends = [dist.isend(torch.tensor([rank + 10.0 * tag]), after, tag=tag) for tag in (1, 2)]
        dist.barrier()
        for tag in (2, 1):
            assert dist.recv(got := torch.empty(1), before, tag=tag) == before
            assert got == before + 10 * tag
        assert all(send.wait() for send in sends)
        ops = [dist.P2POp(dist.isend, torch.tensor([rank]), before)]
        ops.append(dist.P2POp(dist.irecv, got := torch.tensor([-1]), after))
        assert all(work.wait() for work in dist.batch_isend_irecv(ops)) and got == after
        with pytest.raises(shardwise.UnavailableError, match="named"):
            dist.recv(got)


@pytest.mark.parametrize("tag", [0, 100])
def test_two_ranks_can_connect_after_the_one_that_serves_the_store_has_left(tag):
    def store_is_gone():
        with socket.socket() as caller:
            return caller.connect_ex(("127.0.0.1", int(os.environ["MASTER_PORT"]))) != 0

    @in_group(3)
    def _(rank):
        assert not store_is_gone()
        dist.barrier()
        if rank > 0:
            wait_until(store_is_gone)
            value = torch.tensor(rank)
            dist.send(value, 2, tag=tag) if rank == 1 else dist.recv(value, 1, tag=tag)
            assert value == 1


@pytest.mark.parametrize("transfer", [dist.isend, dist.irecv])
@pytest.mark.parametrize("leave", [dist.destroy_process_group, lambda: os._exit(0)])
def test_a_first_message_fails_when_the_other_rank_is_gone(transfer, leave):
    @on_ranks(2)
    def _(rank):
        dist.init_process_group("shardwise", timeout=datetime.timedelta(days=1))
        work = transfer(torch.ones(1), 1) if rank == 0 else None
        dist.barrier()
        if rank == 1:
            return leave()
        with pytest.raises(shardwise.PeerError, match="rank 1 (destroyed|died).* rank 0 waited"):
            work.wait(datetime.timedelta(seconds=60))


def test_groups_leave_the_port_for_rpc_to_the_program(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        monkeypatch.setenv("RPC_MASTER_PORT", str(taken.getsockname()[1]))
        in_group(2)(lambda rank: (dist.send, dist.recv)[rank](torch.ones(1), 1 - rank))


def test_objects_subgroups_and_functional_collectives():
    @in_group(4)
    def _(rank):
        dist.all_gather_object(objects := [None] * 4, {"rank": "x" * rank})
        assert objects == [{"rank": "x" * each} for each in range(4)]
        dist.scatter_object_list(own := [None], objects, 0)
        dist.gather_object(own[0], back := [None] * 4 if rank == 3 else None, 3)
        dist.broadcast_object_list(shared := [back], 3)
        assert shared == [objects]

        odd = dist.new_group([1, 3])
        if rank % 2:
            dist.all_reduce(total := torch.tensor(rank), group=odd)
            assert total == 4 and dist.get_backend(odd) == "shardwise"
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))
        assert (
            functional.all_reduce(torch.tensor([rank]), "sum", mesh["inner"]) == rank // 2 * 4 + 1
        )
        with dist._coalescing_manager(device=torch.device("cpu")):
            for tensor in (tensors := [torch.ones(2), torch.ones(3)]):
                dist.all_reduce(tensor)
        assert torch.cat(tensors).tolist() == [4] * 5


@pytest.mark.parametrize(
    "kind", [pytest.param("ddp", marks=ANY_DEVICE), "views", "unused", "zero", "compiled"]
)
def test_ddp_matches_one_process(kind):
    options = {
        "views": {"gradient_as_bucket_view": True},
        "unused": {"find_unused_parameters": True},
    }

    @in_group(2)
    def _(rank):
        plain, model = trained_plainly(2, before_step=clip), seeded(Net, rank)
        megabytes = 25 if kind == "compiled" else 0.002  # The compiler refuses small buckets.
        ddp = DistributedDataParallel(model, bucket_cap_mb=megabytes, **options.get(kind, {}))
        optimizer = adamw(model)
        if kind == "zero":
            optimizer = ZeroRedundancyOptimizer(
                model.parameters(), torch.optim.AdamW, lr=0.01, eps=1e-4
            )
        if kind == "compiled":
            ddp = torch.compile(ddp, backend="aot_eager")
        train(ddp, optimizer, [rank], before_step=clip)
        assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=2e-6)
        if kind == "zero":
            optimizer.consolidate_state_dict()
            assert rank or len(optimizer.state_dict()["state"]) == len(list(model.parameters()))


@ANY_DEVICE
def test_an_asynchronous_call_keeps_its_input_and_lets_the_caller_compute():
    @in_group(2)
    def _(rank):
        output = torch.empty(2 << 18, device=DEVICE)
        torch.zeros(1 << 18, device=DEVICE).fill_(1).sum().item()  # CUDA loads these kernels now.
        all_gather_single(output, output[: 1 << 18].clone())  # The ranks connect.
        if rank == 1:
            dist.recv(torch.empty(1), 0)
        work = all_gather_single(
            output, torch.full([1 << 18], rank + 1.0, device=DEVICE), async_op=True
        )
        # On a GPU this would get the input's memory, or wait for rank 1 behind the collective.
        assert torch.zeros(1 << 18, device=DEVICE).sum().item() == 0
        if rank == 0:
            assert not work.is_completed()
            dist.send(torch.empty(1), 1)
        work.wait()
        assert output.view(2, -1).mean(1).tolist() == [1, 2]


def test_ddp_averages_sparse_gradients():
    @in_group(2)
    def _(rank):
        table = DistributedDataParallel(nn.Embedding(5, 1, sparse=True))
        (table(torch.tensor([rank, 3])) * torch.tensor([[2], [1 - 2 * rank]])).sum().backward()
        gradient = table.module.weight.grad.coalesce()
        assert gradient.indices().tolist() == [[0, 1, 3]] and gradient.values().tolist() == [
            [1],
            [1],
            [0],
        ]


def test_fsdp2_trains_and_resumes_from_a_distributed_checkpoint(tmp_path):
    plain = trained_plainly(2, steps=range(4), before_step=clip)

    def make(seed):
        model = seeded(Net, seed)
        for module in (*model.blocks, model):
            fully_shard(module, mesh=init_device_mesh("cpu", (2,)))
        return model, adamw(model)

    @in_group(2)
    def _(rank):
        model, optimizer = make(0)
        train(model, optimizer, [rank], range(2), before_step=clip)
        state = dict(zip("ab", get_state_dict(model, optimizer), strict=True))
        dcp.save(state, checkpoint_id=tmp_path / "first")
        dcp.async_save(state, checkpoint_id=tmp_path / "second").result()

        model, optimizer = make(1)
        state = dict(zip("ab", get_state_dict(model, optimizer), strict=True))
        dcp.load(state, checkpoint_id=tmp_path / "second")
        set_state_dict(model, optimizer, model_state_dict=state["a"], optim_state_dict=state["b"])
        train(model, optimizer, [rank], range(2, 4), before_step=clip)
        whole = {key: value.full_tensor() for key, value in model.state_dict().items()}
        assert_close(whole, plain.state_dict(), rtol=0, atol=2e-6)


def test_a_failure_under_ddp_is_an_exception_and_not_a_crash():
    @in_group(2)
    def _(rank):
        ddp = DistributedDataParallel(nn.Linear(2, 2))
        with pytest.raises(RuntimeError, match="differs between ranks"):
            dist.barrier() if rank else ddp(torch.ones(2)).sum().backward()


def test_workers_can_be_forked_after_a_kernel_has_used_threads():
    code = """import torch, shardwise
torch.set_num_threads(2)
def work(rank): return torch.ones(1 << 22).add(1).sum().item()
assert work(0) == shardwise.spawn(work, 2, start_method="fork") == 1 << 23"""
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)


def test_the_groups_timeout_names_the_late_rank():
    def body(rank):
        dist.init_process_group("shardwise")
        hasty = dist.new_group(timeout=datetime.timedelta(seconds=2))
        time.sleep(1000) if rank else dist.all_reduce(torch.ones(1), group=hasty)

    with pytest.raises(shardwise.DeadlineError, match="rank 1 did not arrive within 2 s"):
        on_ranks(2, body)


def test_a_callback_may_wait_for_another_collective():
    @in_group(2)
    def _(rank):
        def start(_=None):
            return dist.all_reduce(total, async_op=True).get_future()

        total = torch.ones(1)
        time.sleep(0.1 * rank)  # So that rank 0's callback runs in the background.
        assert start().then(lambda _: start().wait()[0]).wait() == 4


def test_tags_may_count_up_and_a_receive_may_stay_unmatched():
    @in_group(2, timeout=datetime.timedelta(days=1))
    def _(rank):
        for tag in range(100, 200):
            value = torch.tensor(tag * (1 - rank))
            dist.recv(value, 0, tag=tag) if rank else dist.send(value, 1, tag=tag)
            assert value == tag
        wait_until(lambda: threading.active_count() < 5)
        dist.irecv(value, 1 - rank)


def test_aborting_a_group_ends_its_work_and_no_other():
    @in_group(2)
    def _(rank):
        other = dist.new_group()
        if rank == 0:
            spared = dist.all_reduce(total := torch.ones(1), async_op=True)
            threading.Timer(0.1, other.abort).start()
            with pytest.raises(shardwise.PeerError):
                dist.barrier(other)
            dist.send(torch.ones(1), 1)
            assert spared.wait() and total == 2
        else:
            dist.recv(torch.ones(1), 0)
            dist.all_reduce(torch.ones(1))


def test_forms_of_calls_that_gloo_takes():
    @in_group(2)
    def _(rank):
        own, sizes = torch.arange(4) + 10 * rank, [2, 2] if rank else None
        dist.all_to_all_single(output := torch.empty_like(own), own, sizes, sizes)
        assert output.tolist() == [[0, 1, 10, 11], [2, 3, 12, 13]][rank]
        dist.group.WORLD.allreduce(most := torch.tensor(rank), op=Op.MAX).wait()
        dist.group.WORLD.broadcast(last := torch.tensor(rank), root=1).wait()
        dist.all_reduce(huge := torch.sparse_coo_tensor([[rank << 39]], [1.0], [1 << 40]))
        assert most == last == 1 and huge.coalesce().indices().tolist() == [[0, 1 << 39]]
        if rank == 0:
            with pytest.raises(shardwise.ArgumentError, match="one size"):
                dist.gather(torch.ones(2), [torch.ones(1), torch.ones(3)])


@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_a_large_tensor_outlives_the_worker_that_returned_it(method):
    tensor = shardwise.spawn(lambda rank: torch.full([25 << 20], 7.0), 1, start_method=method)
    assert tensor.nbytes == 100 << 20 and (tensor.numpy() == 7).all()
