"""Checkpoints on FUSE mounts with the habits of NFS and of object stores. Each is one machine's."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import shardwise as sw
from ranks import on_ranks, wait_until

ODD_MOUNT = Path(sw.__file__).parent / "bin" / "odd_mount"


@pytest.fixture
def mounted(tmp_path):
    """Gives two views of `tmp_path / "disk"`."""
    if not ODD_MOUNT.exists():
        assert "CI" not in os.environ
        pytest.skip("the build has not found libfuse")
    servers = []

    def mount(habits):
        (tmp_path / "disk").mkdir()
        views = [tmp_path / name for name in "ab"]
        for view in views:
            view.mkdir()
            servers.append(server := subprocess.Popen([ODD_MOUNT, habits, tmp_path / "disk", view]))
            wait_until(lambda: view.is_mount() or server.poll() is not None)  # noqa: B023
            if not view.is_mount():
                pytest.skip("this user may not mount FUSE")
        return views

    yield mount
    (tmp_path / "disk" / "stalled").unlink(missing_ok=True)
    for server in servers:
        server.terminate()
        server.wait()


def engine_of(value, count=300_000, comm=None):
    weights = sw.Param("w", np.full(count, value, np.float32))
    return sw.Engine(comm or sw.Communicator(), [weights], stage=1)


def saved_value(folder):
    values = np.zeros(sw.Checkpoint(folder).params[0].shape, np.float32)
    sw.Checkpoint(folder).read("w", values)
    assert (values == values[0]).all()
    return values[0]


@pytest.mark.parametrize("habits", ["ln", "c", "s"])
def test_ranks_on_two_machines_save_resume_rotate_and_consolidate(mounted, habits, tmp_path):
    views = mounted(habits)

    @on_ranks(2)
    def _(rank):
        run, comm = views[rank] / "run", sw.Communicator()
        for step in (1, 2):
            engine = engine_of(7 if step == 1 else 0, comm=comm)
            if latest := sw.latest_checkpoint(run):
                engine.load(latest)
            assert not (run / f"step-{step}" / "shardwise-manifest.json").exists()
            comm.barrier()
            engine.save(run / f"step-{step}", keep_last=1)
            assert sw.latest_checkpoint(run).name == f"step-{step}"
        sw.Checkpoint(run / "step-2").consolidate(views[rank] / f"{rank}.safetensors")
        sw.Checkpoint(run / "step-2").consolidate(views[rank] / f"{rank}", max_file_bytes=1000)

    assert os.listdir(tmp_path / "disk" / "run") == ["step-2"]
    assert (load_file(tmp_path / "disk" / "1.safetensors")["w"] == 7).all()


@contextlib.contextmanager
def stalled_save(value, folder, disk):
    """Another job is in the middle of a save. Afterwards the list says whether it succeeded."""
    (disk / "stall").touch()
    program = f"from {__name__} import *; import sys; engine_of({value}).save(sys.argv[1])"
    job = subprocess.Popen([sys.executable, "-c", program, folder], cwd=Path(__file__).parent)
    outcome = []
    try:
        wait_until((disk / "stalled").exists)
        yield outcome
    finally:
        (disk / "stalled").unlink()
        outcome.append(job.wait() == 0)


def has_saved(engine, folder, **options):
    try:
        engine.save(folder, **options)
    except sw.FileError:
        return False
    return True


@pytest.mark.parametrize("habits", ["l", "ln", "-", "c"])
def test_of_two_machines_that_save_to_one_folder_one_is_refused(mounted, habits, tmp_path):
    a, b = mounted(habits)
    engine_of(1).save(a / "saved")
    with stalled_save(2, a / "saved", tmp_path / "disk") as first:
        second = has_saved(engine_of(3), b / "saved")
    assert first[0] != second and (first[0] or "l" not in habits)
    assert saved_value(tmp_path / "disk" / "saved") == (3 if second else 2)


@pytest.mark.parametrize("habits", ["l", "-"])
def test_rotation_spares_or_refuses_a_save_from_another_machine(mounted, habits, tmp_path):
    a, b = mounted(habits)
    engine = engine_of(1)
    engine.save(b / "step-1", keep_last=1)
    with stalled_save(2, a / "step-1", tmp_path / "disk") as other:
        has_saved(engine, b / "step-2", keep_last=1)
    assert other == [True] or habits == "-"
    assert saved_value(tmp_path / "disk" / "step-2") == 1
    assert not other[0] or saved_value(tmp_path / "disk" / "step-1") == 2
