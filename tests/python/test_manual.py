"""Runs the Python of the README and of the manual, each page on two ranks."""

import re
from pathlib import Path

import pytest
import torch
from lightning import Fabric, Trainer

import shardwise
from ranks import on_ranks
from training import Block, seeded

ROOT = Path(__file__).parents[2]
BLOCKS = [
    pytest.param(block, id=f"{page.stem}-{number}")
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if page.stem not in ("accelerate", "transformers")  # test_trainer.py runs these.
    for number, block in enumerate(re.findall(r"(?ms)^```python\n(.*?)^```", page.read_text()))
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
    for printed in re.findall(r"# Prints (.*)", block):
        assert printed in capfd.readouterr().out
