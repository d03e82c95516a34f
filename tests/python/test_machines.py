"""The real torchrun, on the two machines of tests/on-machines."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import shardwise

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


def test_gloo_carries_the_leg_between_machines():
    output = torchrun(29502, __file__)
    assert output.count("matches one process") == 3
    assert "over the caller's transport, with 2 on its machine" in output
    # Only a sender and its receiver use our own sockets.
    assert output.count("over tcp") == output.count("of 2 is on the host, over tcp") == 4


def act_as_a_rank():
    import torch
    import torch.distributed as dist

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
    for stage in (2, 3):
        expect_parity(rank, 3, stage)
    dist.destroy_process_group()
    print("matches one process")


if __name__ == "__main__":
    act_as_a_rank()
