import ctypes
import gc
import os
from pathlib import Path

import pytest

MADV_COLLAPSE = 25

os.environ.update(
    SHARDWISE_TIMEOUT="30",
    SHARDWISE_THREADS="1",
    OMP_NUM_THREADS="1",
    GLOO_SOCKET_IFNAME="lo",
    NCCL_SOCKET_IFNAME="lo",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_UPDATE_DOWNLOAD_COUNTS="0",
    # Otherwise asking whether there is a GPU would initialize the driver.
    PYTORCH_NVML_BASED_CUDA_CHECK="1",
)
# Any backward pass initializes the driver of a GPU that it can see, even on the CPU, and ranks
# cannot be forked after that.
if os.environ.setdefault("TEST_DEVICE", "cpu") == "cpu":
    os.environ["CUDA_VISIBLE_DEVICES"] = ""


def pytest_configure(config):
    config.addinivalue_line("markers", "any_device: with TEST_DEVICE=cuda it runs on a GPU")


@pytest.hookimpl(wrapper=True)
def pytest_collection(session):
    """The imports make millions of lasting objects, which the collector would scan many times."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_sessionfinish():
    gc.unfreeze()  # Or nanobind would report them as leaks.


@pytest.fixture(autouse=True, scope="module")
def huge_pages():
    """Puts this process's heap into huge pages, if Linux can.

    Otherwise a third of a typical test goes into copying and freeing the ranks' page tables.
    """
    madvise = ctypes.CDLL(None).madvise
    madvise.argtypes = [ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int]
    for line in Path("/proc/self/maps").read_text().splitlines():
        addresses, access, _, _, _, *name = line.split()
        if access == "rw-p" and name in ([], ["[heap]"]):
            start, end = (int(address, 16) for address in addresses.split("-"))
            madvise(start, end - start, MADV_COLLAPSE)


@pytest.fixture(autouse=True)
def only_ranks_train(request, monkeypatch):
    """A test that may run on a GPU must leave pytest's own process able to fork."""
    if request.node.get_closest_marker("any_device") is None:
        return
    import torch

    pytest_pid, backward = os.getpid(), torch.autograd.backward

    def checked(*args, **kwargs):
        assert os.getpid() != pytest_pid, "train inside on_ranks, or in on_ranks(1, ...)"
        return backward(*args, **kwargs)

    monkeypatch.setattr(torch.autograd, "backward", checked)
