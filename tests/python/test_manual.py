"""Runs the Python of the README and of the manual, each block on two ranks."""

import os
import re
import runpy
import shutil
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint  # Once here, and not in each forked rank.
from lightning import Fabric, Trainer
from torch.testing import assert_close

import shardwise
from ranks import on_ranks
from training import Block, seeded

ROOT = Path(__file__).parents[2]
# A block that starts with a file's name is part of a whole program, and is run with the rest of it:
# below, or by test_tutorial.py.
FILE_NAME = re.compile(r"# (\w+\.py)\n")
PAGES_WITH_FILES = ("from-fsdp2", "tutorial")


def blocks_of(page):
    return re.findall(r"(?ms)^```python\n(.*?)^```", page.read_text())


BLOCKS = [
    pytest.param(block, id=f"{page.stem}-{number}")
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if page.stem not in ("accelerate", "transformers")  # test_trainer.py runs these.
    for number, block in enumerate(blocks_of(page))
    if not (page.stem in PAGES_WITH_FILES and FILE_NAME.match(block))
]
assert len(BLOCKS) > 5


@pytest.mark.parametrize("block", BLOCKS)
def test_a_block_runs(block, capfd, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(rank):
        model = seeded(Block)
        names = {
            "torch": torch,
            "shardwise": shardwise,
            "sw": shardwise,
            "Trainer": Trainer,
            "Fabric": Fabric,
            "Block": Block,
            "model": model,
            "optimizer": torch.optim.AdamW(model.parameters()),
            "loader": [(torch.ones(12), torch.zeros(12))] * 2,
            "dataset": [(torch.ones(12), torch.zeros(12))] * 9,
            "loss_fn": torch.nn.functional.mse_loss,
        }
        if re.search(r"\bcomm\b", block):
            names["comm"] = shardwise.Communicator()
        exec(block, names)

    on_ranks(1 if "spawn(" in block or "Trainer(" in block else 2, run)
    output = capfd.readouterr().out
    for printed in re.findall(r"# Prints (.*)", block):
        assert printed in output


# The port from FSDP2.

IN_FP32 = {"torch.bfloat16": "torch.float32"}
AS_REPLICAS = {'int(os.environ["LOCAL_WORLD_SIZE"])': "1"}


def write_the_port(folder, edits):
    blocks = blocks_of(ROOT / "docs" / "from-fsdp2.md")
    files = {name[1]: block for block in blocks if (name := FILE_NAME.match(block))}
    assert list(files) == ["common.py", "before.py", "after.py", "convert.py"]
    for old, new in edits.items():
        for name in ("before.py", "after.py"):
            assert old in files[name]
            files[name] = files[name].replace(old, new)
    for name, text in files.items():
        (folder / name).write_text(text)


@pytest.fixture
def run_program(capfd, tmp_path, monkeypatch):
    """Runs a file of `tmp_path`, and returns the step, loss and norm of each line it prints."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)

    def run(name, ranks=2):
        @on_ranks(ranks)
        def _(rank):
            torch.manual_seed(rank)
            sys.path.insert(0, os.getcwd())
            runpy.run_path(name)

        lines = re.findall(r"step (\d+): loss (\S+), norm (\S+)", capfd.readouterr().out)
        return torch.tensor([[float(number) for number in line] for line in lines])

    return run


@pytest.mark.parametrize(
    ("edits", "tolerance"),
    [({}, 2e-2), (IN_FP32, 2e-4), (IN_FP32 | AS_REPLICAS, 2e-4)],
    ids=["as_shown", "fp32", "replicas"],
)
def test_the_port_goes_on_as_fsdp2_does(edits, tolerance, run_program, tmp_path):
    write_the_port(tmp_path, edits)
    run_program("before.py")
    run_program("convert.py", ranks=1)
    expected, expected_weights = run_program("before.py"), torch.load("model.pt")
    shutil.rmtree("dcp")
    os.remove("model.pt")
    log = run_program("after.py")
    assert log[:, 0].tolist() == list(range(10, 20))
    assert_close(log, expected, rtol=tolerance, atol=2e-4)
    assert_close(torch.load("model.pt"), expected_weights, rtol=0, atol=tolerance / 10)


def test_the_port_learns_from_scratch_and_resumes(run_program, tmp_path):
    write_the_port(tmp_path, {})
    steps, losses, _ = torch.cat([run_program("after.py"), run_program("after.py")]).T
    assert steps.tolist() == list(range(20))
    assert losses[-3:].mean() < losses[:3].mean() / 4
