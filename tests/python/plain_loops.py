"""What the tests of odd loops share: a model of given weights, and one step with it."""

import pytest
from torch.optim import SGD

import shardwise.torch as swt
from training import (
    Weights,
)

BACKENDS = pytest.mark.parametrize("backend", ["gloo", "shardwise"])


def with_sgd(stage, make_optimizer=lambda params: SGD(params, 1), options=(), **values):
    model = Weights(**values)
    return swt.shard(model, make_optimizer(model.parameters()), stage, **dict(options))


def step(model, optimizer, **gradients):
    model(**gradients).backward()
    optimizer.step()
    optimizer.zero_grad()
