"""Unscale, clip, AdamW and a cast on GPT-2's tensors, beside each of PyTorch's forms."""

from torch_support import DEVICE, IS_TINY, print_row, race
from torch_updates import checked_updates

times = race(checked_updates(DEVICE, IS_TINY))
ours = times.pop("Shardwise")
for name, theirs in times.items():
    print_row("unscale + clip + AdamW + cast", ours, f"PyTorch, {name}", theirs, target=1.5)
