"""`shardwise run` on one machine: restarts from snapshots, and preemption."""

import contextlib
import os
import random
import signal
import subprocess
import time
from pathlib import Path

import pytest

import shardwise
from ranks import is_alive, wait_until
from restarts import BIN, Job, children_of


@pytest.fixture
def job(tmp_path):
    with contextlib.closing(Job(tmp_path)) as job:
        yield job


def run(*arguments):
    command = [BIN / "shardwise", "run", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=100, check=False)


def written_steps(job):
    with shardwise.Checkpoint(job.saves / "snapshot") as checkpoint:
        checkpoint.verify()
        return int.from_bytes(checkpoint.blob("steps"), "little")


def test_a_hundred_kills_repeat_at_most_a_step_each_and_leave_the_same_bits(job):
    """Most of a step is its snapshot, and every fourth kill comes within a few ms of the fork."""
    choose = random.Random(1)
    job.start(0, "-n", 3, "--max-restarts", 100)
    killed = set()
    for kill in range(100):
        while len(ranks := job.ranks(0)) < 3 or killed & set(ranks):
            assert job.launchers[0].poll() is None
            time.sleep(0.001)
        time.sleep(choose.uniform(0, 0.08 if kill % 4 else 0.01))
        killed |= set(ranks)
        os.kill(choose.choice(ranks), signal.SIGKILL)
    wait_until(lambda: "used 100 of its 100 restarts" in job.text())
    job.await_training(3, after=len(job.events("resumed")) - 1)
    assert job.finish() == [0]
    assert job.text().count("The job starts again") == 100
    assert max(job.repeated_steps()) <= 1
    job.expect_weights_of_replay()
    assert not job.saves.exists()


def test_a_stalled_rank_is_replaced(job):
    job.start(0, "-n", 2, "--max-restarts", 5, SHARDWISE_TIMEOUT="3", TICK="1000")
    job.await_training(2)
    os.kill(job.ranks(0)[1], signal.SIGSTOP)
    job.await_training(2, after=1)
    assert job.finish() == [0]
    assert max(job.repeated_steps()) <= 1
    job.expect_weights_of_replay()


@pytest.mark.parametrize("restarts", [0, 1])
def test_with_no_restart_left_the_snapshot_is_written_and_other_ranks_go_on_from_it(job, restarts):
    job.start(0, "-n", 2, "--max-restarts", restarts, TICK="1000")
    for attempt in range(restarts + 1):
        job.await_training(2, after=attempt)
        os.kill(job.ranks(0)[1], signal.SIGKILL)
    assert job.statuses() == [128 + signal.SIGKILL]
    assert ("No restart is left" in job.text()) == (restarts > 0)
    assert 0 <= job.events("stepped")[-1][1] - written_steps(job) <= 1
    job.start(0, "-n", 3)
    job.await_training(3)
    assert job.finish() == [0]
    job.expect_weights_of_replay()


@pytest.mark.parametrize("target", ["launcher", "group", "rank"])
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2])
def test_a_signal_stops_all_ranks_at_one_step_and_loses_none(job, number, target):
    job.start(0, "-n", 2, "--max-restarts", 5, TICK="1000")
    job.await_training(2)
    launcher = job.launchers[0].pid
    os.kill({"launcher": launcher, "group": -launcher, "rank": job.ranks(0)[1]}[target], number)
    ends_launcher = number == signal.SIGTERM and target != "rank"
    assert job.statuses() == [-number if ends_launcher else 0]
    [(_, stopped)] = job.events("stopped")
    assert written_steps(job) == stopped == job.events("stepped")[-1][1]
    assert len(job.events("resumed")) == 1


def test_ctrl_c_writes_the_snapshot_too(job):
    job.start(0, "-n", 2, "--max-restarts", 5, TICK="1000")
    job.await_training(2)
    os.killpg(job.launchers[0].pid, signal.SIGINT)
    assert job.statuses() == [-signal.SIGINT]
    assert 0 <= job.events("stepped")[-1][1] - written_steps(job) <= 1


def test_a_snapshot_that_cannot_be_written_is_a_failure(job):
    job.saves.mkdir()
    (job.saves / "snapshot").write_text("in the way")
    job.start(0, "-n", 2, TICK="1000")
    job.await_training(2)
    job.launchers[0].send_signal(signal.SIGUSR1)
    assert job.statuses() == [1]
    assert "The latest snapshot is not written" in job.text()


def test_the_launcher_holds_two_snapshots_and_nothing_outlives_it(job):
    job.start(0, "-n", 2, "--max-restarts", 5, TICK="1000")
    job.await_training(2)
    os.kill(job.ranks(0)[0], signal.SIGKILL)
    job.await_training(2, after=1)
    [supervisor] = children_of(job.launchers[0].pid)
    files = Path(f"/proc/{supervisor}/fd").iterdir()
    slots = [file for file in files if "shardwise snapshot" in os.readlink(file)]
    plan = [BIN / "shardwise", "plan", "-n2", "--params=50000", "--units=1", "--dtype=fp32"]
    planned = subprocess.check_output(plan, text=True).partition("for each rank ")[2].split()[:2]
    assert planned == ["585.94", "KiB"]  # Two snapshots of half of 12 bytes for each parameter.
    spare = 4 * (68 << 10)
    assert 0 < sum(slot.stat().st_size for slot in slots) - 2 * 585.94 * 1024 < spare

    processes = [supervisor, *job.ranks(0)]
    job.launchers[0].kill()
    wait_until(lambda: not any(map(is_alive, processes)))
    assert not job.saves.exists()


def test_too_little_room_for_a_snapshot_is_a_clear_error(job):
    job.start(0, "-n", 1, prefix=["prlimit", "--fsize=500000"])
    assert job.statuses() == [1]
    assert "rank 0's part of the snapshot needs 1 MiB on machine 0" in job.text()


def test_a_job_that_never_gets_further_stops_with_its_first_error():
    script = "echo $TORCHELASTIC_RESTART_COUNT; exit 7"
    result = run("-n", 1, "--max-restarts", 1000, "--", "sh", "-c", script)
    assert (result.returncode, result.stdout.split()) == (7, list("01234"))
    assert "5 times in a row" in result.stderr


def test_tags_follow_a_restart():
    script = 'printf "try $TORCHELASTIC_RESTART_COUNT"; [ $TORCHELASTIC_RESTART_COUNT = 1 ]'
    result = run("-n", 1, "--tag", "--max-restarts", 1, "--", "sh", "-c", script)
    assert (result.returncode, result.stdout) == (0, "[0] try 0\n[0] try 1\n")


def test_a_rank_that_dies_of_a_warning_is_not_started_again():
    script = "kill -USR1 $(cut -d' ' -f4 /proc/$PPID/stat); exec sleep 100"
    result = run("-n", 1, "--max-restarts", 3, "--", "sh", "-c", script)
    assert result.returncode == 128 + signal.SIGUSR1
    assert "starts again" not in result.stderr


def test_a_kill_after_the_grace_says_so():
    script = "trap '' TERM; kill $(cut -d' ' -f4 /proc/$PPID/stat); exec sleep 100"
    result = run("-n", 1, "--grace", 0.2, "--", "sh", "-c", script)
    assert "killed rank 0, still running 0.2 s after signal 15" in result.stderr
    assert "--grace" in result.stderr
    assert "30" in run("--help").stdout


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--max-restarts", -1], "max-restarts"),
        (["--min-machines", 1], "requires --max-restarts"),
        (["--max-restarts", 1, "--min-machines", 2], "min_machines must be"),
    ],
)
def test_bad_options_are_refused(options, cause):
    result = run("-n", 1, *options, "--", "true")
    assert result.returncode == 2 and cause in result.stderr
