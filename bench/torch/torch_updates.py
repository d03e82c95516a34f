"""Unscale, clip, AdamW and a cast to bf16 on GPT-2's tensors, in our way and in PyTorch's."""

from collections.abc import Callable

import torch
from torch import Tensor

import shardwise as sw


def gpt2_tensors(device: str, is_tiny: bool = False) -> list[Tensor]:
    width, words, layers = (16, 100, 1) if is_tiny else (768, 50257, 12)
    layer = [m * width**2 for m in (3, 1, 4, 4)] + [m * width for m in (1, 1, 3, 1, 1, 1, 4, 1)]
    counts = [words * width, 1024 * width, width, width, *layer * layers]
    return [torch.randn(count, device=device) for count in counts]


def pytorchs_updates(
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


def our_update(context: sw.Context, *lists: list[Tensor]) -> Callable[[], None]:
    params, grads, copies, moment1, moment2 = (sw.TensorList(context, each) for each in lists)
    first = lists[0][0]
    steps = first.new_zeros(len(lists[0]), dtype=torch.int64)
    norm, scale = first.new_zeros(1, dtype=torch.float64), first.new_ones(1)

    def update() -> None:
        grads.norm(norm)
        state = {"moment1": moment1, "moment2": moment2, "copies": copies}
        sw.update(
            params, grads, sw.adamw(), steps, norm=norm, loss_scale=scale, max_norm=1, **state
        )

    return update


def checked_updates(
    device: str, is_tiny: bool = False, threads: int | None = None
) -> dict[str, Callable[[], None]]:
    """Ours and PyTorch's, once a step of each has given the same weights."""
    params, grads = gpt2_tensors(device, is_tiny), gpt2_tensors(device, is_tiny)
    own = [param.clone() for param in params]
    casts, own_casts = ([param.bfloat16() for param in params] for _ in range(2))
    moments = ([torch.zeros_like(param) for param in params] for _ in range(2))
    context = sw.Context(device, threads=threads)
    rivals = {"Shardwise": our_update(context, own, grads, own_casts, *moments)}
    rivals |= pytorchs_updates(params, grads, casts)

    rivals["Shardwise"]()
    rivals["folded"]()
    torch.testing.assert_close(own, params)
    torch.testing.assert_close(own_casts, casts)
    return rivals
