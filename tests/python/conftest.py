import os

import pytest

os.environ.update(
    SHARDWISE_TIMEOUT="30",
    SHARDWISE_THREADS="1",
    OMP_NUM_THREADS="1",
    GLOO_SOCKET_IFNAME="lo",
    NCCL_SOCKET_IFNAME="lo",
    HF_HUB_DISABLE_TELEMETRY="1",
    # Otherwise asking whether there is a GPU would initialize the driver.
    PYTORCH_NVML_BASED_CUDA_CHECK="1",
)
# Any backward pass initializes the driver of a GPU that it can see, even on the CPU, and ranks
# cannot be forked after that.
if os.environ.setdefault("TEST_DEVICE", "cpu") == "cpu":
    os.environ["CUDA_VISIBLE_DEVICES"] = ""


def pytest_configure(config):
    config.addinivalue_line("markers", "any_device: with TEST_DEVICE=cuda it runs on a GPU")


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
