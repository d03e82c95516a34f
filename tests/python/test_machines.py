"""The real torchrun, on the two machines of tests/on-machines."""

import gc
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

import shardwise
from ranks import on_two_machines

pytestmark = pytest.mark.skipif("TEST_MACHINES" not in os.environ, reason="needs tests/on-machines")


def torchrun(port, *command):
    """Two ranks on one machine and one on the other. Returns all that they print."""
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "eth0", "SHARDWISE_LOG": "info"}
    with tempfile.TemporaryFile("a+") as log:
        agents = [
            subprocess.Popen(
                [
                    *("nsenter", f"--net=/run/netns/m{machine}", sys.executable),
                    *("-m", "torch.distributed.run", "--nnodes=2", f"--node-rank={machine}"),
                    *(f"--nproc-per-node={2 - machine}", "--master-addr=m0"),
                    *(f"--master-port={port}", *command),
                ],
                env=environment,
                stdout=log,
                stderr=log,
            )
            for machine in range(2)
        ]
        statuses = [agent.wait() for agent in agents]
        log.seek(0)
        output = log.read()
    assert statuses == [0, 0], output
    return output


def test_a_c_program_meets_in_torchruns_store():
    minimal = Path(shardwise.__file__).parent / "bin" / "minimal"
    assert torchrun(29501, "--no-python", minimal).count("w = ") == 3


def test_ucx_carries_the_leg_between_machines_if_it_is_built():
    output = torchrun(29502, __file__)
    assert output.count("matches one process") == 3
    has_ucx = "with UCX" in shardwise.info()
    assert set(re.findall(r"on the host, over (\w+)", output)) == {"ucx" if has_ucx else "tcp"}


def test_rpc_across_machines_needs_a_secret():
    def refused(rank):
        with pytest.raises(shardwise.ArgumentError, match="SHARDWISE_TOKEN"):
            shardwise.Rpc(shardwise.Communicator(), {"abs": abs})

    def served(rank):
        with shardwise.Rpc(shardwise.Communicator(), {"abs": abs}) as rpc:
            assert rpc.call(f"worker{1 - rank}", "abs", -3) == 3

    assert on_two_machines(refused, 29503) == [0, 0]
    assert on_two_machines(served, 29504, SHARDWISE_TOKEN="a long random text") == [0, 0]


def test_a_process_group_serves_no_remote_calls():
    import torch
    import torch.distributed as dist

    import shardwise.torch

    def body(rank):
        dist.init_process_group("shardwise")
        (dist.recv if rank else dist.send)(value := torch.tensor(rank + 7), 1 - rank)
        assert value == 7
        held = gc.get_referents(*gc.get_objects())
        assert any(type(each) is shardwise.Communicator for each in held)
        assert not any(type(each) is shardwise._core.RpcWorker for each in held)
        dist.barrier()

    assert on_two_machines(body, 29505) == [0, 0]


@pytest.mark.parametrize("environment", [{}, {"SHARDWISE_INTERFACE": "eth0"}])
def test_a_killed_rank_on_another_machine_is_named(environment):
    import torch
    import torch.distributed as dist

    import shardwise.torch

    def body(rank):
        dist.init_process_group("shardwise")
        dist.all_reduce(torch.ones(1))
        if rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(shardwise.PeerError, match="rank 1"):
            dist.all_reduce(torch.ones(1))

    assert on_two_machines(body, 29506 + len(environment), **environment) == [0, -signal.SIGKILL]


def act_as_a_rank():
    import torch
    import torch.distributed as dist

    from test_any_program import expect_ddps_values
    from training import Net, adamw, expect_parity, seeded, train

    dist.init_process_group("shardwise")
    rank = dist.get_rank()
    dist.all_reduce(total := torch.full([1 << 20], rank + 1.0))
    assert (total == 6).all()
    send = dist.isend(torch.tensor(rank), (rank + 1) % 3)
    dist.recv(got := torch.tensor(-1), (rank - 1) % 3)
    assert send.wait() and got == (rank - 1) % 3

    plain, model = seeded(Net), seeded(Net, rank)
    train(plain, adamw(plain), range(3))
    train(torch.nn.parallel.DistributedDataParallel(model), adamw(model), [rank])
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=2e-6)
    for seed in (1, 2):
        expect_ddps_values(rank, seed)
    for stage in (2, 3):
        model, _ = expect_parity(rank, 3, stage)
    dist.destroy_process_group()
    if rank == 2:  # The other machine's ranks have come to their end by then.
        time.sleep(2)
        torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=2e-6)
    print("matches one process")


if __name__ == "__main__":
    act_as_a_rank()
