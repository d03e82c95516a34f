"""Times the first index of an epoch of 50 million samples, beside PyTorch if it is installed.

Usage: first_index.py LIBSHARDWISE
"""

import ctypes
import importlib.util
import statistics
import sys
import time

SAMPLES = 50_000_000
SHUFFLES = {"SW_SHUFFLE_TORCH": 1, "SW_SHUFFLE_STATELESS": 2}


class Options(ctypes.Structure):
    _fields_ = [
        ("struct_size", ctypes.c_size_t),
        ("shuffle", ctypes.c_int),
        ("remainder", ctypes.c_int),
        ("seed", ctypes.c_uint64),
        ("batch_size", ctypes.c_size_t),
        ("drop_last_batch", ctypes.c_int32),
        ("reserved", ctypes.c_int32),
    ]


def ours(library: ctypes.CDLL, shuffle: int, seed: int) -> tuple[float, int]:
    options = Options(ctypes.sizeof(Options), shuffle, 0, seed, 1, 0)
    sampler, index, count = ctypes.c_void_p(), ctypes.c_int64(), ctypes.c_size_t()
    samples = ctypes.c_size_t(SAMPLES)
    start = time.perf_counter()
    failed = library.sw_sampler_create(samples, 0, 2, ctypes.byref(options), ctypes.byref(sampler))
    failed |= library.sw_sampler_next_batch(sampler, ctypes.byref(index), ctypes.byref(count))
    seconds = time.perf_counter() - start
    assert not failed
    library.sw_sampler_destroy(sampler)
    return seconds, index.value


def pytorchs(seed: int) -> tuple[float, int]:
    from torch.utils.data import DistributedSampler

    start = time.perf_counter()
    indices = iter(DistributedSampler(range(SAMPLES), 2, 0, seed=seed))
    index = next(indices)
    return time.perf_counter() - start, index


def main() -> None:
    library = ctypes.CDLL(sys.argv[1])
    has_torch = importlib.util.find_spec("torch") is not None
    times: dict[str, list[float]] = {}
    for seed in range(3):
        turn = {name: ours(library, shuffle, seed) for name, shuffle in SHUFFLES.items()}
        if has_torch:
            turn["PyTorch"] = pytorchs(seed)
            assert turn["PyTorch"][1] == turn["SW_SHUFFLE_TORCH"][1]
        for name, (seconds, _) in turn.items():
            times.setdefault(name, []).append(seconds)
    for name, seconds in times.items():
        print(f"first index of {SAMPLES:,}: {1e3 * statistics.median(seconds):10.3f} ms  {name}")
    if not has_torch:
        print("PyTorch is skipped: set PYTHON to an interpreter that has it.")


if __name__ == "__main__":
    main()
