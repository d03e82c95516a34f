"""Follows docs/tutorial.md as a reader does: saves its files, and runs its commands in order.

On the page, a `python` block is the file that its first line names. The lines of an `sh` block run
at the same time, as in separate terminals. A `text` block is what the block before it prints.
"""

import os
import re
import shlex
import socket
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import pytest
from safetensors import safe_open

import shardwise

PAGE = (Path(__file__).parents[2] / "docs" / "tutorial.md").read_text()
PROGRAMS = {
    "python": sys.executable,
    "shardwise": str(Path(shardwise.__file__).parent / "bin" / "shardwise"),
}
LOSS = re.compile(r"step (\d+): loss (\S+)")


@dataclass
class Run:
    commands: str
    printed: str
    shown: str = ""


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def run_together(commands, folder):
    """Returns all that the commands print, errors and warnings included."""
    # The commands run in another folder, where a relative path would no longer find the package.
    environment = {**os.environ, "PYTHONPATH": str(Path(shardwise.__file__).parents[1])}
    with ExitStack() as stack:
        processes = []
        for line in commands.replace(":29500", f":{free_port()}").splitlines():
            process = subprocess.Popen(
                [PROGRAMS.get(word, word) for word in shlex.split(line)],
                cwd=folder,
                env=environment,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        printed = "".join(process.communicate(timeout=300)[0] for process in processes)
    assert all(process.returncode == 0 for process in processes), f"{commands}{printed}"
    return printed


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("tutorial")


@pytest.fixture(scope="module")
def runs(folder):
    runs = []
    for language, block in re.findall(r"(?ms)^```(\w+)\n(.*?)^```", PAGE):
        if language == "python":
            (folder / re.match(r"# (\w+\.py)\n", block)[1]).write_text(block)
        elif language == "sh":
            runs.append(Run(commands=block, printed=run_together(block, folder)))
        else:
            runs[-1].shown = block
    return runs


def losses_in(text):
    return {int(step): float(loss) for step, loss in LOSS.findall(text)}


def test_each_command_prints_what_the_page_shows(runs):
    assert len(runs) == 7
    for run in runs:
        assert LOSS.sub(r"step \1", run.printed) == LOSS.sub(r"step \1", run.shown), run.commands
        assert losses_in(run.printed) == pytest.approx(losses_in(run.shown), abs=5e-3)


def test_every_run_has_the_losses_of_plain_pytorch(runs):
    plain, *sharded = [losses for run in runs if (losses := losses_in(run.printed))]
    assert plain[20] < plain[5] / 2
    assert len(sharded) == 5
    for losses in sharded:  # Rounding may change the last of the printed digits.
        assert losses == pytest.approx({step: plain[step] for step in losses}, abs=1.5e-3)


@pytest.mark.usefixtures("runs")
def test_the_plain_model_loads_the_exported_weights_and_has_learned(folder):
    task = {}
    exec((folder / "task.py").read_text(), task)
    model, (x, y) = task["make_model"](), task["make_batch"](step=1000)
    untrained = (model(x) - y).square().mean()
    with safe_open(folder / "model.safetensors", "pt") as file:
        model.load_state_dict({name: file.get_tensor(name) for name in file.keys()})
    assert (model(x) - y).square().mean() < untrained / 4
