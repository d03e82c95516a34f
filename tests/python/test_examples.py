"""The examples give the losses of plain PyTorch in one process.

With GPT2=distilbert/distilgpt2 in the environment, that model takes the place of the tiny one.
"""

import os
import pydoc_data.topics
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from torch import nn

import shardwise
from training import SHARDED_STAGES, STAGES

EXAMPLES = Path(__file__).parents[2] / "examples"
BIN = Path(shardwise.__file__).parent / "bin"
TEXT = "".join(pydoc_data.topics.topics.values())


def losses_of(ranks, *command):
    command = [BIN / "shardwise", "run", "-n", ranks, "--", *command]
    output = subprocess.check_output(list(map(str, command)), text=True)
    return [float(loss) for loss in re.findall(r"step \d+ loss (\S+)", output)]


def step(model, optimizer, loss):
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()


def regression_losses(widths, steps):
    """Rank 0's, of two ranks that each draw a model and then their data from their own seed."""
    drawn = []
    for rank in range(2):
        torch.manual_seed(rank)
        layers = [nn.Linear(*pair) for pair in zip(widths, widths[1:], strict=False)]
        drawn.append((layers, [torch.randn(32, 8) for _ in range(steps)]))
    model = nn.Sequential(*[each for layer in drawn[0][0] for each in (layer, nn.Tanh())][:-1])
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=0.01), []
    for batches in zip(drawn[0][1], drawn[1][1], strict=True):
        own = [nn.functional.mse_loss(model(x), x.sum(1, keepdim=True)) for x in batches]
        step(model, optimizer, sum(own) / 2)
        losses.append(own[0].item())
    return losses


def test_the_pytorch_example():
    expected = regression_losses([8, 64, 1], 201)[::100]
    assert losses_of(2, sys.executable, EXAMPLES / "train_torch.py") == pytest.approx(
        expected, abs=2e-3
    )


@STAGES
def test_the_libtorch_example(stage):
    expected = regression_losses([8, 64, 64, 1], 30)
    assert losses_of(2, BIN / "train_libtorch", stage) == pytest.approx(expected, abs=1e-4)


def save_tiny_gpt2(folder):
    words = Tokenizer(models.BPE())
    words.pre_tokenizer = pre_tokenizers.ByteLevel()
    words.train_from_iterator(
        [TEXT[:50_000]], trainers.BpeTrainer(vocab_size=300, show_progress=False)
    )
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        vocab_size=300,
        n_positions=64,
        n_embd=32,
        n_layer=2,
        n_head=2,
        bos_token_id=0,
        eos_token_id=0,
    )
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    """The example's arguments, its losses, and a last batch with the loss that it then has."""
    name = os.environ.get("GPT2") or save_tiny_gpt2(tmp_path_factory.mktemp("tiny"))
    lr = 5e-5 if "GPT2" in os.environ else 1e-2
    tokens = transformers.AutoTokenizer.from_pretrained(name)(TEXT, verbose=False).input_ids
    sequences = torch.tensor(tokens[: len(tokens) // (6 * 64) * 6 * 64]).view(-1, 64)
    order = list(torch.utils.data.DistributedSampler(sequences, 1, 0))
    model = transformers.AutoModelForCausalLM.from_pretrained(name).eval()
    optimizer = torch.optim.AdamW(model.parameters(), lr)
    warmup = torch.optim.lr_scheduler.LinearLR(optimizer, start_factor=0.2, total_iters=8)
    losses = []
    for batch in sequences[order[: 6 * 11]].split(6):
        losses.append(model(batch, labels=batch).loss)
        step(model, optimizer, losses[-1])
        warmup.step()
    return ["--model", name, "--lr", lr], [loss.item() for loss in losses], batch


@SHARDED_STAGES
def test_gpt2_is_fine_tuned_resumed_on_more_ranks_and_opened_by_transformers(stage, gpt2, tmp_path):
    arguments, expected, last_batch = gpt2
    example = [
        sys.executable,
        EXAMPLES / "finetune_gpt2.py",
        tmp_path,
        *arguments,
        "--stage",
        stage,
    ]
    losses = losses_of(2, *example, "--steps", 6) + losses_of(3, *example, "--steps", 10)
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "model", output_loading_info=True
    )
    assert not any(report.values())
    losses.append(model(last_batch, labels=last_batch).loss.item())
    print("largest difference:", max(abs(a - b) for a, b in zip(losses, expected, strict=True)))
    assert losses == pytest.approx(expected, abs=1e-4)
