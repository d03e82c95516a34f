"""`shardwise run` loses machines, and takes them in again. It runs under `tests/on-machines 3`."""

import contextlib
import os
import signal
import subprocess
import time
from pathlib import Path

import pytest

import shardwise
from ranks import wait_until
from restarts import Job

MACHINES = pytest.mark.parametrize("machine", range(3))


@pytest.fixture
def job(tmp_path):
    with contextlib.closing(Job(tmp_path)) as job:
        yield job
    for machine in range(3):
        set_link(machine, "up")


def set_link(machine, state):
    subprocess.run(["ip", "link", "set", f"to-m{machine}", state], check=True)


def start(job, machine, *options, machines=3, timeout=30):
    place = ["--machines", machines, "--machine", machine, "--master", "m0:29500"]
    job.start(
        machine,
        *["-n", 1, "--no-bind", "--max-restarts", 5, *place, *options],
        prefix=["nsenter", f"--net=/run/netns/m{machine}"],
        SHARDWISE_TIMEOUT=str(timeout),
        SHARDWISE_LOG="info",
        TICK="5000",
    )


def await_backups(job, ranks, after=0):
    attempts = job.await_training(ranks, after=after)
    wait_until(lambda: "has all its backups" in job.text().rpartition("resumed ")[2])
    job.await_training(ranks, job.events("stepped")[-1][1] + 2 - job.events("resumed")[-1][2])
    return attempts


def start_all(job, *options, machines=3, timeout=30):
    for machine in range(machines):
        start(job, machine, *options, machines=machines, timeout=timeout)
    return await_backups(job, machines)


def expect_finish(job):
    assert set(job.finish()) == {0}
    assert all(step > 0 for _, _, step in job.events("resumed")[1:])
    job.expect_weights_of_replay()


@MACHINES
def test_the_job_goes_on_without_a_machine_and_with_it_when_it_returns(job, machine):
    attempts = start_all(job, "--min-machines", 2)
    job.kill_machine(machine)
    attempts = job.await_training(2, after=attempts)
    start(job, machine, "--min-machines", 2)
    job.await_training(3, after=attempts)
    expect_finish(job)
    assert job.repeated_steps()[-1] <= 1
    assert not job.saves.exists()


def test_the_job_starts_again_when_the_ranks_of_all_machines_hang(job):
    attempts = start_all(job, timeout=5)
    for rank in [rank for machine in range(3) for rank in job.ranks(machine)]:
        os.kill(rank, signal.SIGSTOP)
    job.await_training(3, after=attempts)
    expect_finish(job)
    assert "the job has stalled" in job.text() and job.repeated_steps()[-1] <= 1


@MACHINES
def test_the_job_goes_on_while_a_link_is_cut_and_when_it_is_mended(job, machine):
    attempts = start_all(job, "--min-machines", 1)
    set_link(machine, "down")
    attempts = job.await_training(2, after=attempts)
    wait_until(lambda: "This machine waits" in job.text() and not job.ranks(machine))
    set_link(machine, "up")
    job.await_training(3, after=attempts)
    expect_finish(job)
    assert [ranks for _, ranks, _ in job.events("resumed")] == [3, 2, 3]


def test_a_rank_that_is_killed_costs_a_step_at_most(job):
    attempts = start_all(job)
    for machine in range(3):
        os.kill(job.ranks(machine)[0], signal.SIGKILL)
        attempts = job.await_training(3, after=attempts)
    expect_finish(job)
    assert max(job.repeated_steps()) <= 1


def test_without_min_machines_it_waits_for_the_lost_one(job):
    attempts = start_all(job)
    job.kill_machine(0)
    wait_until(lambda: "This machine waits" in job.text())
    start(job, 0)
    job.await_training(3, after=attempts)
    expect_finish(job)


@pytest.mark.parametrize("is_warned", [False, True])
def test_if_that_never_returns_the_others_write_the_snapshot(job, is_warned):
    start_all(job, timeout=1000 if is_warned else 6)
    job.kill_machine(0)
    if is_warned:
        wait_until(lambda: "This machine waits" in job.text())
        job.launchers[2].send_signal(signal.SIGUSR1)
    assert job.statuses() == [1, 1]
    assert ("only 2 of its 3 machines" in job.text()) != is_warned
    job.launchers.clear()
    for machine in range(2):
        start(job, machine, machines=2)
    job.await_training(2)
    expect_finish(job)


def test_a_machine_that_is_told_to_end_leaves_without_losing_a_step(job):
    attempts = start_all(job, "--min-machines", 2)
    job.launchers[0].terminate()
    assert job.launchers.pop(0).wait(60) == -signal.SIGTERM
    attempts = job.await_training(2, after=attempts)
    assert job.repeated_steps() == [0, 0]
    job.launchers[2].terminate()  # Too few are left, so this ends the job.
    assert job.statuses() == [128 + signal.SIGTERM, -signal.SIGTERM]
    with shardwise.Checkpoint(job.saves / "snapshot") as written:
        assert int.from_bytes(written.blob("steps"), "little") == job.events("stopped")[-1][1]


def test_of_two_halves_only_the_one_with_the_lowest_machine_goes_on(job):
    attempts = start_all(job, "--min-machines", 1, machines=2, timeout=6)
    set_link(1, "down")
    job.await_training(1, after=attempts)
    assert job.launchers.pop(1).wait(60) == 1
    assert "may be going on without them" in job.text()
    assert len(job.events("resumed")) == attempts + 1
    expect_finish(job)


def test_the_last_machine_goes_on_if_it_has_seen_the_others_end(job):
    attempts = start_all(job, "--min-machines", 1)
    job.kill_machine(0)
    attempts = await_backups(job, 2, after=attempts)
    job.kill_machine(1)
    job.await_training(1, after=attempts)
    expect_finish(job)


def test_losing_both_copies_of_a_part_is_an_error_and_no_new_start(job):
    attempts = start_all(job, "--min-machines", 1)
    for machine in (1, 2):
        os.killpg(job.launchers[machine].pid, signal.SIGSTOP)
    time.sleep(1)  # They die with heartbeats unread.
    for machine in (1, 2):
        job.kill_machine(machine)
    assert job.statuses() == [1]
    assert "nothing whole to resume from" in job.text()
    assert len(job.events("resumed")) == attempts


def test_a_machine_that_vanishes_while_it_leaves_is_a_lost_one(job):
    attempts = start_all(job, "--min-machines", 2)
    os.kill(job.ranks(1)[0], signal.SIGSTOP)  # So the machine is still waiting for its rank.
    job.launchers[1].terminate()
    status = Path(f"/proc/{job.ranks(1)[0]}/status")
    wait_until(lambda: f"ShdPnd:\t{1 << signal.SIGTERM - 1:016x}" in status.read_text())
    job.kill_machine(1)
    job.await_training(2, after=attempts)
    expect_finish(job)
