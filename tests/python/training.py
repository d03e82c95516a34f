"""Small models, and plain PyTorch in one process as the reference for training them."""

import copy
import os

import pytest
import torch
import torch._dynamo  # The first optimizer imports it, which each worker would repeat.
from torch import nn

import shardwise.torch as swt

# The tests with this mark put their models on DEVICE, which may be "cuda".
ANY_DEVICE = pytest.mark.any_device
DEVICE = os.environ.get("TEST_DEVICE", "cpu")
STAGES = pytest.mark.parametrize("stage", [0, 1, 2, 3])
SHARDED_STAGES = pytest.mark.parametrize("stage", [1, 2, 3])


class Block(nn.Module):
    def __init__(self, width=12):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, 2 * width)
        self.down = nn.Linear(2 * width, width)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


class Net(nn.Module):
    """Its embedding is its head too."""

    def __init__(self, width=12, layers=3, words=17):
        super().__init__()
        self.embed = nn.Embedding(words, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(layers))
        self.head = nn.Linear(width, words, bias=False)
        self.head.weight = self.embed.weight

    def through(self, block, x):
        return block(x)

    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = self.through(block, x)
        return self.head(x)


def seeded(make, seed=0):
    torch.manual_seed(seed)
    model = make()
    return model if DEVICE == "cpu" else model.to(DEVICE)


def tokens(step, rank, device=DEVICE):
    generator = torch.Generator().manual_seed(100 * step + rank)
    return torch.randint(17, (4, 5), generator=generator).to(device)


def loss_of(model, batch):
    logits = model(batch).flatten(0, 1).float()
    return nn.functional.cross_entropy(logits, batch.roll(1, 1).flatten())


def adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-4)


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)


def train(model, optimizer, ranks, steps=range(3), loss=loss_of, before_step=lambda *_: None):
    """Each step takes the mean of the losses of those ranks' batches."""
    optimizers = optimizer if isinstance(optimizer, list) else [optimizer]
    for step in steps:
        for rank in ranks:
            (loss(model, tokens(step, rank)) / len(ranks)).backward()
        before_step(model, optimizer)
        for each in optimizers:
            each.step()
            each.zero_grad()


def sharded(make_model, make_optimizer, stage, seed=0, **options):
    model = seeded(make_model, seed)
    options = {"units": Block, "poison": True, "bucket_cap_mb": 0.002, **options}
    return swt.shard(model, make_optimizer(model), stage, **options)


def expect_weights(model, expected, tolerance=2e-6):
    state = swt.full_state_dict(model)
    if state:
        assert list(state) == list(expected.state_dict())
        torch.testing.assert_close(
            state, expected.state_dict(), rtol=tolerance, atol=tolerance, check_device=False
        )


def expect_parity(
    rank, size, stage, make_model=Net, make_optimizer=adamw, options=(), tolerance=2e-6, **how
):
    """Ranks other than 0 start from other weights, which must not count."""
    plain = seeded(make_model)
    untrained = copy.deepcopy(plain.state_dict())
    train(plain, make_optimizer(plain), range(size), **how)
    assert any(not torch.equal(untrained[key], value) for key, value in plain.state_dict().items())
    model, optimizer = sharded(make_model, make_optimizer, stage, seed=rank, **dict(options))
    train(model, optimizer, [rank], **how)
    expect_weights(model, plain, tolerance)
    return model, optimizer


class Weights(nn.Module):
    """Its loss has exactly the gradients that it is given."""

    def __init__(self, **values):
        super().__init__()
        for name, value in values.items():
            value = value if torch.is_tensor(value) else torch.tensor(value, dtype=torch.float32)
            self.register_parameter(name, nn.Parameter(value, value.is_floating_point()))
        if DEVICE != "cpu":
            self.to(DEVICE)

    def forward(self, **gradients):
        return sum(
            (getattr(self, n) * torch.as_tensor(g, device=DEVICE)).sum()
            for n, g in gradients.items()
        )


def expect_values(model, tolerance=1e-6, **expected):
    """On every rank."""
    with swt.gathered(model):
        for name, values in expected.items():
            actual = model.get_parameter(name).detach().float().cpu()
            torch.testing.assert_close(actual, torch.tensor(values).float(), rtol=0, atol=tolerance)
