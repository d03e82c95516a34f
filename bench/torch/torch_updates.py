"""Unscale, clip, AdamW and a cast to bf16 on GPT-2's tensors, in each of PyTorch's ways."""

from collections.abc import Callable

import torch
from torch import Tensor


def gpt2_tensors(device: str, is_tiny: bool = False) -> list[Tensor]:
    width, words, layers = (16, 100, 1) if is_tiny else (768, 50257, 12)
    layer = [m * width**2 for m in (3, 1, 4, 4)] + [m * width for m in (1, 1, 3, 1, 1, 1, 4, 1)]
    counts = [words * width, 1024 * width, width, width, *layer * layers]
    return [torch.randn(count, device=device) for count in counts]


def updates(
    params: list[Tensor], grads: list[Tensor], casts: list[Tensor]
) -> dict[str, Callable[[], None]]:
    for param, grad in zip(params, grads, strict=True):
        param.grad = grad
    scale, found_inf = params[0].new_ones(()), params[0].new_zeros(())
    foreach, fused = torch.optim.AdamW(params, foreach=True), torch.optim.AdamW(params, fused=True)

    def step(optimizer: torch.optim.Optimizer, divisor: Tensor | None, skip: Tensor | None) -> None:
        vars(optimizer).update(grad_scale=divisor, found_inf=skip)
        optimizer.step()
        torch._foreach_copy_(casts, params)

    def plainly(optimizer: torch.optim.Optimizer) -> None:
        torch._amp_foreach_non_finite_check_and_unscale_(grads, found_inf, scale)
        torch.nn.utils.clip_grad_norm_(params, 1.0, foreach=True)
        step(optimizer, None, None)

    def folded() -> None:
        """The fused kernel divides by `grad_scale`, so that can clip too."""
        norm = torch.nn.utils.get_total_norm(grads, foreach=True)
        step(fused, torch.maximum(norm, scale), (~norm.isfinite()).float())

    return {"foreach": lambda: plainly(foreach), "fused": lambda: plainly(fused), "folded": folded}
