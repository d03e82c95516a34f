"""CUDA arrays and streams, under tests/on-gpus. The simulator cannot run PyTorch's kernels."""

import ctypes
import os
import shutil

import numpy as np
import pytest

import shardwise as sw
from ranks import on_ranks

pytestmark = pytest.mark.skipif(
    "gpusim" not in os.environ.get("LD_PRELOAD", "") and not shutil.which("nvidia-smi"),
    reason="needs tests/on-gpus",
)


def address_of(array):
    """It is the first field of a DLPack tensor."""
    unwrap = ctypes.pythonapi.PyCapsule_GetPointer
    unwrap.restype, unwrap.argtypes = ctypes.c_void_p, [ctypes.py_object, ctypes.c_char_p]
    capsule = array.__dlpack__()
    return ctypes.c_void_p(ctypes.c_void_p.from_address(unwrap(capsule, b"dltensor")).value)


class Gpu:
    """Its stream waits for no other, so work that went to another would be a race."""

    def __init__(self):
        self.comm = sw.Communicator("cuda")
        self.runtime = ctypes.CDLL("libcudart.so.13")
        self.handle = ctypes.c_void_p()
        assert self.runtime.cudaSetDevice(self.comm.rank) == 0
        assert self.runtime.cudaStreamCreateWithFlags(ctypes.byref(self.handle), 1) == 0
        self.stream = self.handle.value

    def copy(self, to, source, size):
        assert self.runtime.cudaMemcpyAsync(to, source, ctypes.c_size_t(size), 4, self.handle) == 0

    def upload(self, values):
        values = np.float32(values)
        array = self.comm.alloc(len(values))
        self.copy(address_of(array), values.ctypes, values.nbytes)
        return array

    def download(self, array, count):
        values = np.empty(count, np.float32)
        self.copy(values.ctypes, address_of(array), values.nbytes)
        assert self.runtime.cudaStreamSynchronize(self.handle) == 0
        return values.tolist()


def test_collectives_run_on_the_stream_that_they_are_given():
    @on_ranks(2)
    def _(rank):
        gpu = Gpu()
        array = gpu.upload([rank, 10])
        assert gpu.comm.device == f"cuda:{rank}" and array.__dlpack_device__() == (2, rank)
        gpu.comm.all_reduce(array, stream=gpu.stream)
        assert gpu.download(array, 2) == [1, 20]
        with pytest.raises(sw.ArgumentError, match=f"is not on cuda:{rank}"):
            gpu.comm.all_reduce(np.ones(2, np.float32))


@pytest.mark.parametrize("stage", [2, 3])
def test_an_engine_steps_on_the_stream_that_it_is_given(stage):
    @on_ranks(2)
    def _(rank):
        gpu = Gpu()
        on = {"stream": gpu.stream}
        params = [sw.Param("w", gpu.upload([1, 2, 3]))]
        engine = sw.Engine(gpu.comm, params, stage=stage, groups=[sw.sgd(1)], **on)
        gradient = gpu.upload([2 * rank, 0, -4])
        engine.acquire(0, backward=True, **on)
        engine.add_grad("w", gradient, **on)
        engine.release(0, backward=True, **on)
        engine.backward_end(**on)
        engine.step(**on)
        engine.acquire(0, **on)
        assert gpu.download(engine.weights("w"), 3) == [0, 2, 7]
        engine.release(0, **on)
