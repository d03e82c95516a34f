"""Buffers and frozen parameters: when the ranks share them, and that they keep type and bits."""

import pytest
import torch
import torch._dynamo.backends.common  # Each rank that compiles would import these two.
import torch._inductor.pattern_matcher
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn
from torch.optim import SGD

import shardwise
import shardwise.torch as swt
from ranks import on_ranks
from training import STAGES, Weights

NAMES = "bool int8 int16 uint16 uint32 uint64 float64 complex64 float8_e4m3fn float8_e5m2"
IN_SAFETENSORS = [getattr(torch, name) for name in NAMES.split()]
OTHERS = [torch.complex128, torch.float8_e4m3fnuz, torch.float8_e8m0fnu, torch.float4_e2m1fn_x2]


class Router(nn.Module):
    """It counts the tokens that each expert gets."""

    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.zeros(2))
        self.register_buffer("counts", torch.zeros(2))

    def forward(self, counts):
        self.counts += counts
        return self.w.sum()


def counts_in_a_loop(model, router, optimizer, rank):
    seen = []
    for number in range(4):
        model(torch.tensor([[3.0, 1], [1, 3]][rank])).backward()
        if number % 2 == 0:
            dist.all_reduce(router.counts)
        seen.append(router.counts.tolist())
        optimizer.step()
        optimizer.zero_grad()
        seen.append(router.counts.tolist())
    with torch.no_grad():
        model.eval()(torch.zeros(2))
    return [*seen, router.counts.tolist()]


@STAGES
@pytest.mark.parametrize("compiles", [False, True])
def test_buffers_are_shared_when_ddp_shares_them(stage, compiles):
    @on_ranks(2)
    def _(rank):
        dist.init_process_group("gloo")
        plain, router = Router(), Router()
        ddp = nn.parallel.DistributedDataParallel(plain)
        expected = counts_in_a_loop(ddp, plain, SGD(plain.parameters(), 1), rank)
        model, optimizer = swt.shard(router, SGD(router.parameters(), 1), stage)
        model = torch.compile(model, backend="aot_eager") if compiles else model
        assert counts_in_a_loop(model, router, optimizer, rank) == expected
        assert expected[0] == [4, 4]


@pytest.mark.parametrize("stage", [0, 2])
def test_rank_0_may_evaluate_alone_between_steps(stage):
    @on_ranks(2)
    def _(rank):
        router = Router()
        model, optimizer = swt.shard(router, SGD(router.parameters(), 1), stage)
        for _ in range(3):
            model.train()(torch.tensor([1.0, rank])).backward()
            optimizer.step()
            optimizer.zero_grad()
            if rank == 0:
                model.eval()(torch.zeros(2))
        assert router.counts.tolist() == [3, rank]


def test_a_buffer_that_is_registered_later_is_shared_too():
    @on_ranks(2)
    def _(rank):
        router = Router()
        model, optimizer = swt.shard(router, SGD(router.parameters(), 1))
        router.register_buffer("late", torch.tensor(rank + 1))
        for _ in range(2):
            model(torch.zeros(2)).backward()
        assert router.late == 1


def bits(dtype, seed):
    generator = torch.Generator().manual_seed(seed)
    limit = 2 if dtype == torch.bool else 256
    shape = 3, 5 * dtype.itemsize
    return torch.randint(limit, shape, dtype=torch.uint8, generator=generator).view(dtype)


def with_types(dtypes, seed, stage, **options):
    model = Weights(w=1.0)
    for number, dtype in enumerate(dtypes):
        model.register_parameter(f"p{number}", nn.Parameter(bits(dtype, seed), False))
        model.register_buffer(f"b{number}", bits(dtype, seed + 1))
    return swt.shard(model, SGD([model.w], 1), stage, **options)


def expect_bits(state, dtypes, seed):
    for number, dtype in enumerate(dtypes):
        for name, expected in (
            (f"p{number}", bits(dtype, seed)),
            (f"b{number}", bits(dtype, seed + 1)),
        ):
            assert (state[name].dtype, state[name].shape) == (dtype, expected.shape)
            assert torch.equal(state[name].view(torch.uint8), expected.view(torch.uint8)), dtype


@STAGES
def test_every_type_keeps_its_bits_through_steps_saves_and_exports(stage, tmp_path):
    dtypes = IN_SAFETENSORS + OTHERS

    @on_ranks(2)
    def _(rank):
        model, optimizer = with_types(dtypes, 10 * rank, stage, mixed_precision=stage % 2 == 1)
        for _ in range(2):
            model(w=1.0).backward()
            optimizer.step()
            optimizer.zero_grad()
        with swt.gathered(model):
            expect_bits(model.state_dict(), dtypes, 0)
        swt.save(tmp_path / "saved", model, optimizer)

    @on_ranks(3)
    def _(rank):
        model, optimizer = with_types(dtypes, 20, 3 - stage)
        swt.load(tmp_path / "saved", model, optimizer)
        if state := swt.full_state_dict(model):
            expect_bits(state, dtypes, 0)
        shardwise.Checkpoint(tmp_path / "saved").consolidate(tmp_path / f"{rank}.safetensors")
        model, _ = with_types(dtypes, 30, stage)
        swt.load(tmp_path / f"{rank}.safetensors", model)
        with swt.gathered(model):
            expect_bits(model.state_dict(), dtypes, 0)

    expect_bits(load_file(tmp_path / "0.safetensors"), IN_SAFETENSORS, 0)


def test_a_frozen_quantized_base_is_sharded():
    @on_ranks(2)
    def _(rank):
        model = Weights(w=1.0, codes=torch.ones(16 << 20, dtype=torch.int8))
        model, optimizer = swt.shard(model, SGD([model.w], 1), 3)
        assert torch.from_dlpack(optimizer.engine.shard(1, "weights")[0]).nbytes < 9 << 20
        assert model(codes=torch.tensor(1.0)) == 16 << 20
