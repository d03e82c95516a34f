"""torch_step.py SECONDS [cpu]

Unscale, clip, AdamW and a cast to bf16 on GPT-2's tensors in PyTorch, beside the SECONDS that
gpu_kernel_bench has measured. With `cpu` the tensors are tiny, only to show that it runs.
"""

import statistics
import sys
import time
from collections.abc import Callable

import torch

device = "cpu" if "cpu" in sys.argv else "cuda"
width, words, layers = (768, 50257, 12) if device == "cuda" else (16, 100, 1)
layer = [m * width * width for m in (3, 1, 4, 4)] + [m * width for m in (1, 1, 3, 1, 1, 1, 4, 1)]
counts = [words * width, 1024 * width, width, width, *layer * layers]

params = [torch.nn.Parameter(torch.randn(count, device=device)) for count in counts]
grads = [torch.randn_like(param) for param in params]
for param, grad in zip(params, grads, strict=True):
    param.grad = grad
casts = [param.detach().bfloat16() for param in params]
scale, found_inf = torch.ones((), device=device), torch.zeros((), device=device)
foreach, fused = torch.optim.AdamW(params, foreach=True), torch.optim.AdamW(params, fused=True)


def plainly(optimizer: torch.optim.Optimizer) -> None:
    torch._amp_foreach_non_finite_check_and_unscale_(grads, found_inf, scale)
    torch.nn.utils.clip_grad_norm_(params, 1.0, foreach=True)
    vars(optimizer).update(grad_scale=None, found_inf=None)
    optimizer.step()


def folded() -> None:
    """The fused kernel divides by `grad_scale`, so that can clip too."""
    norm = torch.nn.utils.get_total_norm(grads, foreach=True)
    vars(fused).update(grad_scale=torch.maximum(norm, scale), found_inf=(~norm.isfinite()).float())
    fused.step()


@torch.no_grad()
def seconds_for(step: Callable[[], None]) -> float:
    start = time.perf_counter()
    for _ in range(10):
        step()
        torch._foreach_copy_(casts, params)
    casts[-1][0].item()
    return (time.perf_counter() - start) / 10


forms = {"foreach": lambda: plainly(foreach), "fused": lambda: plainly(fused), "folded": folded}
turns = [[seconds_for(step) for step in forms.values()] for _ in range(8)][1:]
for name, times in zip(forms, zip(*turns, strict=True), strict=True):
    row = "unscale + clip + AdamW + cast", sys.argv[1], f"PyTorch, {name}", statistics.median(times)
    print("time", *row, 1.5, sep="\t")
