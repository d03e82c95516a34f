"""torch_step.py SECONDS [cpu]

PyTorch's updates, beside the SECONDS that gpu_kernel_bench has measured. With `cpu` the tensors are
tiny, only to show that it runs. The kit puts torch_updates.py beside this.
"""

import statistics
import sys
import time
from collections.abc import Callable

from torch_updates import gpt2_tensors, updates

device = "cpu" if "cpu" in sys.argv else "cuda"
params, grads = (gpt2_tensors(device, device == "cpu") for _ in range(2))
casts = [param.bfloat16() for param in params]


def seconds_for(update: Callable[[], None]) -> float:
    start = time.perf_counter()
    for _ in range(10):
        update()
    casts[-1][0].item()
    return (time.perf_counter() - start) / 10


forms = updates(params, grads, casts)
turns = [[seconds_for(update) for update in forms.values()] for _ in range(8)][1:]
for name, times in zip(forms, zip(*turns, strict=True), strict=True):
    row = "unscale + clip + AdamW + cast", sys.argv[1], f"PyTorch, {name}", statistics.median(times)
    print("time", *row, 1.5, sep="\t")
