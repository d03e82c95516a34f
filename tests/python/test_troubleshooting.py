"""Keeps docs/troubleshooting.md true to the messages that it quotes.

The page quotes a message as code, in a heading or in bold, with `...` for the parts that vary. Each
quote must match the text of one statement in the source. The commonest mistakes are also made in
real jobs, to show that they give the message under which the page describes them.
"""

import ast
import os
import re
import signal
import time
from pathlib import Path

import pytest
import torch
import torch._dynamo  # The first optimizer imports it, which each rank would repeat.

import shardwise
import shardwise.torch
from ranks import on_ranks

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs" / "troubleshooting.md").read_text()
QUOTES = re.findall(r"(?m)(?:^### |\*\*)`([^`]+)`", PAGE)
CPP_FOLDERS = "api bootstrap checkpoint cli comm core launch net sharding".split()
# Stands for a value that the program puts into a message.
VALUE = "\0"
CPP_TOKEN = re.compile(
    r"""//[^\n]* | /\*.*?\*/ | '(?:\\.|[^'\\])'
      | "(?P<text>(?:\\.|[^"\\\n])*)" | (?P<value>\w+) | (?P<end>;)""",
    re.VERBOSE | re.DOTALL,
)


def cpp_messages(source):
    """Yields the string literals of each statement, joined as `cat` joins them."""
    message = ""
    for token in CPP_TOKEN.finditer(source):
        if token["text"]:
            message += re.sub(r"""\\(["'])""", r"\1", token["text"])
        elif token["value"]:
            message += VALUE
        elif token["end"]:
            yield message
            message = ""


def python_messages(source):
    """Yields each string and f-string, except the docstrings."""
    nodes = list(ast.walk(ast.parse(source)))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    for node in nodes:
        if isinstance(node, ast.JoinedStr):
            yield "".join(p.value if isinstance(p, ast.Constant) else VALUE for p in node.values)
        elif isinstance(node, ast.Constant) and node not in docstrings:
            yield str(node.value)


def pattern_of(quote):
    return ".*".join(map(re.escape, quote.split("...")))


def is_among(quote, messages):
    return any(map(re.compile(pattern_of(quote)).search, messages))


def test_each_quote_is_in_the_source():
    messages = []
    for folder in CPP_FOLDERS:
        for path in (ROOT / folder).rglob("*.[ch]pp"):
            messages += cpp_messages(path.read_text())
    for path in (ROOT / "python" / "shardwise").rglob("*.py"):
        messages += python_messages(path.read_text())
    assert len(QUOTES) > 50
    assert [quote for quote in QUOTES if not is_among(quote, messages)] == []


def test_each_entry_has_a_quote_as_its_heading():
    assert re.findall(r"(?m)^### (?!`[^`]+`$).*", PAGE) == []


@pytest.mark.parametrize(
    ("read", "source"),
    [
        (cpp_messages, '// "a comment"\nfail("rank ", rank, " is "\n"late"); log("too");'),
        (python_messages, '"a comment"\nfail(f"rank {rank} is " "late"); log("too")'),
    ],
    ids=["cpp", "python"],
)
def test_a_quote_matches_only_the_text_of_one_message(read, source):
    messages = list(read(source))
    assert is_among("rank ... is late", messages)
    for stale in ("rank ... was late", "rank  is late", "late ... rank", "late...too", "a comment"):
        assert not is_among(stale, messages)


# The mistakes. Each is run by two ranks.


def sharded(outputs=2):
    model = torch.nn.Linear(2, outputs)
    return shardwise.torch.shard(model, torch.optim.AdamW(model.parameters()))


def train(model, optimizer, steps=1, value=1.0):
    for _ in range(steps):
        model(torch.full([2], value)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()


def start_only_one_rank(rank):
    if rank == 0:
        shardwise.Communicator(timeout=0.2)


def set_no_port(rank):
    del os.environ["MASTER_PORT"]
    shardwise.Communicator()


def build_different_models(rank):
    sharded(outputs=2 + rank)


def save_on_one_rank(rank):
    model, optimizer = sharded()
    train(model, optimizer)
    if rank == 0:
        shardwise.torch.save("saves", model, optimizer)
    train(model, optimizer)


def scale_gradients_by_own_number(rank):
    model, optimizer = sharded()
    model(torch.ones(2)).sum().backward()
    model.weight.grad.div_(2 + rank)
    optimizer.step()


def load_weights_on_one_rank(rank):
    model, optimizer = sharded()
    if rank == 0:
        model.load_state_dict(torch.nn.Linear(2, 2).state_dict())
    train(model, optimizer)


def keep_a_rank_busy(rank):
    comm = shardwise.Communicator(timeout=2)
    if rank == 1:
        time.sleep(60)  # The launcher ends it when rank 0 has failed.
    comm.barrier()


def kill_a_rank(rank):
    if rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)


def step_the_old_optimizer(rank):
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.AdamW(model.parameters())
    shardwise.torch.shard(model, optimizer)
    train(model, optimizer)


def cast_after_sharding(rank):
    model, optimizer = sharded()
    model.half()
    model(torch.ones(2).half()).sum().backward()
    optimizer.step()


def save_to_separate_folders(rank):
    shardwise.torch.save(f"saves-{rank}", *sharded())


def load_the_parent_folder(rank):
    model, optimizer = sharded()
    shardwise.torch.save("saves/step-1", model, optimizer)
    shardwise.torch.load("saves", model, optimizer)


def load_into_another_model(rank):
    shardwise.torch.save("saves", *sharded(outputs=2))
    shardwise.torch.load("saves", *sharded(outputs=3))


def train_on_nan(rank):
    train(*sharded(), steps=21, value=torch.nan)


MISTAKES = {
    start_only_one_rank: "did not join ... within",
    set_no_port: "MASTER_PORT is not set",
    build_different_models: "the engine differs from rank 0's",
    save_on_one_rank: "collective ... differs between ranks",
    scale_gradients_by_own_number: "changed the averaged gradients in different ways",
    load_weights_on_one_rank: "sw_engine_gather_begin(..., writable)",
    keep_a_rank_busy: "did not arrive within ... waited in",
    kill_a_rank: "was killed by",
    step_the_old_optimizer: "this optimizer has been sharded: use the one that shard() returned",
    cast_after_sharding: "has been given another type, device or shape",
    save_to_separate_folders: "All ranks must share the folder",
    load_the_parent_folder: "it is not a checkpoint",
    load_into_another_model: "does not fit the engine, so nothing is loaded",
    train_on_nan: "steps in a row were skipped",
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_gives_the_message_that_the_page_says(mistake, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert MISTAKES[mistake] in QUOTES
    with pytest.raises(shardwise.Error, match=pattern_of(MISTAKES[mistake])):
        on_ranks(2, mistake)
