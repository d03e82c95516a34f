"""Between machines, under torchrun: what fewer bits cost a fine-tune of distilgpt2.

finetune.py MODEL_FOLDER

Each run trains on Python's language reference, and is judged by the loss of its master weights, in
fp32, on text that it has not seen. A seed chooses the batches.
"""

import copy
import gc
import pydoc_data.topics
import sys
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import shardwise.torch
from ranks import record

MODEL, SEEDS, STEPS, TOKENS, HELD_OUT, LR = sys.argv[1], 3, 40, 128, 32, 5e-5
BF16 = {"compute_dtype": torch.bfloat16}
# The options of each run, and the exact run that it is compared with.
RUNS: dict[str, tuple[dict[str, Any], str | None]] = {
    "fp32": ({"stage": 2}, None),
    "int8": ({"stage": 2, "compress": "int8"}, "fp32"),
    "int4": ({"stage": 2, "compress": "int4"}, "fp32"),
    "int8 at stage 3": ({"stage": 3, "compress": "int8"}, "fp32"),
    "bf16": ({"stage": 2, **BF16}, None),
    "8-bit state": ({"stage": 2, "state_bits": 8, **BF16}, "bf16"),
}


@torch.no_grad()
def loss_on(model: nn.Module, sequences: Tensor) -> float:
    """The ranks share the sequences."""
    own = sequences[dist.get_rank() :: dist.get_world_size()].split(2)
    total = torch.stack([model(each, labels=each).loss for each in own]).double().mean()
    dist.all_reduce(total)
    return total.item() / dist.get_world_size()


def fine_tuned(start: nn.Module, sequences: Tensor, seed: int, **options: Any) -> nn.Module:
    model = copy.deepcopy(start)
    optimizer = torch.optim.AdamW(model.parameters(), LR)
    warmup = torch.optim.lr_scheduler.LinearLR(optimizer, start_factor=0.2, total_iters=8)
    block = type(model.get_submodule("transformer.h.0"))
    model, optimizer = shardwise.torch.shard(
        model, optimizer, max_grad_norm=1.0, units=block, **options
    )
    order = torch.randperm(len(sequences), generator=torch.Generator().manual_seed(seed))
    for batch in sequences[order][dist.get_rank() :: dist.get_world_size()].split(1)[:STEPS]:
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        warmup.step()
    result, masters = copy.deepcopy(start), shardwise.torch.full_state_dict(model)
    if masters:
        result.load_state_dict(masters)
    for param in result.parameters():
        dist.broadcast(param.detach(), 0)
    return result


def main() -> None:
    text = "".join(pydoc_data.topics.topics.values())
    tokens = torch.tensor(AutoTokenizer.from_pretrained(MODEL)(text, verbose=False).input_ids)
    sequences = tokens.unfold(0, TOKENS, TOKENS)
    is_held_out = torch.zeros(len(sequences), dtype=torch.bool)
    is_held_out[torch.linspace(0, len(sequences) - 1, HELD_OUT).long()] = True
    start = AutoModelForCausalLM.from_pretrained(MODEL).eval()  # Without dropout.
    before = loss_on(start, sequences[is_held_out])
    gains: dict[str, list[float]] = {}
    for name, (options, exact) in RUNS.items():
        gains[name] = []
        for seed in range(SEEDS):
            tuned = fine_tuned(start, sequences[~is_held_out], seed, **options)
            gains[name].append(before - loss_on(tuned, sequences[is_held_out]))
            gc.collect()
        if dist.get_rank() == 0:
            print(f"{name}: from {before:.4f}, the loss falls by {gains[name]}", flush=True)
            if exact:
                record("finetune", {}, run=name, gains=gains[name], exact_gains=gains[exact])


dist.init_process_group("gloo")
main()
dist.barrier()
dist.destroy_process_group()
