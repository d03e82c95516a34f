"""Runs tests/launch/restarted_program.cpp under `shardwise run`, and reads what it has done."""

import contextlib
import os
import signal
import subprocess
from pathlib import Path

import shardwise
from ranks import wait_until

BIN = Path(shardwise.__file__).parents[2] / "bin"
PROGRAM = BIN / "restarted_program"


def children_of(pid):
    found = []
    for path in Path(f"/proc/{pid}/task").glob("*/children"):
        with contextlib.suppress(OSError):
            found += map(int, path.read_text().split())
    return found


class Job:
    """The launchers of one job. All write to one log."""

    def __init__(self, folder):
        self.saves, self.log = folder / "saves é", folder / "log"
        self.launchers = {}

    def start(self, machine, *options, prefix=(), **environment):
        command = [*prefix, BIN / "shardwise", "run", *options, "--", PROGRAM, "train", self.saves]
        with open(self.log, "a") as log:
            self.launchers[machine] = subprocess.Popen(
                list(map(str, command)),
                stdout=log,
                stderr=log,
                env={**os.environ, **environment},
                start_new_session=True,
            )

    def ranks(self, machine):
        supervisors = children_of(self.launchers[machine].pid)
        return [rank for supervisor in supervisors for rank in children_of(supervisor)]

    def kill_machine(self, machine):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.launchers[machine].pid, signal.SIGKILL)
        self.launchers.pop(machine).wait()

    def close(self):
        for machine in [m for m, each in self.launchers.items() if each.poll() is None]:
            self.kill_machine(machine)
        print(
            "\n".join(line for line in self.text().splitlines() if not line.startswith("stepped"))
        )

    def text(self):
        return self.log.read_text()

    def events(self, *kinds):
        lines = [line.split() for line in self.text().rpartition("\n")[0].splitlines()]
        return [(each[0], *map(int, each[1:])) for each in lines if each and each[0] in kinds]

    def await_training(self, ranks, steps=20, after=0):
        """Waits until an attempt of so many ranks, after the first `after`, has taken its steps."""

        def has_trained():
            events = self.events("resumed", "stepped")
            starts = [event for event in events if event[0] == "resumed"][after:]
            return starts and starts[-1][1] == ranks and events[-1][-1] >= starts[-1][2] + steps

        wait_until(has_trained)
        return len(self.events("resumed"))

    def finish(self):
        Path(f"{self.saves}.finish").touch()
        return self.statuses()

    def statuses(self):
        return [launcher.wait(100) for launcher in self.launchers.values()]

    def repeated_steps(self):
        """For each restart, how many finished steps it has gone back."""
        repeats, done = [], 0
        for kind, *_, step in self.events("resumed", "stepped"):
            if kind == "resumed":
                repeats.append(done - step)
            done = step
        return repeats

    def expect_weights_of_replay(self):
        """The same steps on the same ranks, with an ordinary checkpoint wherever those change."""
        (_, weights, last), stages = self.events("weights")[-1], []
        for _, ranks, start in self.events("resumed"):
            stages = [stage for stage in stages if stage[1] < start]
            if not stages or stages[-1][0] != ranks:
                stages.append((ranks, start))
        assert stages[0][1] == 0
        ends = [start for _, start in stages[1:]] + [last]
        for (ranks, _), end in zip(stages, ends, strict=True):
            command = [PROGRAM, "replay", f"{self.saves}.replay", str(end)]
            output = subprocess.check_output([BIN / "shardwise", "run", f"-n{ranks}", *command])
        assert output.split() == [b"weights", str(weights).encode(), str(last).encode()]
