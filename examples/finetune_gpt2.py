"""Fine-tunes GPT-2 on a text. Run again, on any number of ranks, it resumes from its checkpoint.

    shardwise run -n 2 -- python finetune_gpt2.py out --stage 3 --steps 20
    shardwise run -n 3 -- python finetune_gpt2.py out --stage 2 --steps 40

Then `AutoModelForCausalLM.from_pretrained("out/model")` opens the result.
"""

import argparse
import itertools
import pydoc_data.topics
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

import shardwise
import shardwise.torch

parser = argparse.ArgumentParser(description="Fine-tunes GPT-2 on a text, or resumes.")
parser.add_argument("out", type=Path, help="folder for the checkpoint and the finished model")
parser.add_argument("--model", default="distilbert/distilgpt2", help="name or folder")
parser.add_argument("--text", type=Path, help="by default, Python's language reference")
parser.add_argument("--stage", type=int, default=2)
parser.add_argument("--steps", type=int, default=20, help="in all, with those of earlier runs")
parser.add_argument("--batch", type=int, default=6, help="sequences in a step, over all ranks")
parser.add_argument("--length", type=int, default=64, help="tokens in a sequence")
parser.add_argument("--lr", type=float, default=5e-5)
args = parser.parse_args()

dist.init_process_group("shardwise")
rank, ranks = dist.get_rank(), dist.get_world_size()
if args.batch % ranks:
    parser.error(f"--batch must be a multiple of the {ranks} ranks")

tokenizer = AutoTokenizer.from_pretrained(args.model)
text = args.text.read_text() if args.text else "".join(pydoc_data.topics.topics.values())
tokens = torch.tensor(tokenizer(text, verbose=False).input_ids)
if len(tokens) < args.batch * args.length:
    parser.error(f"the text has {len(tokens)} tokens, and a step needs {args.batch * args.length}")
sequences = tokens.unfold(0, args.length, args.length)
sequences = sequences[: len(sequences) // args.batch * args.batch]
sampler = shardwise.torch.DistributedSampler(sequences)
loader = DataLoader(sequences, args.batch // ranks, sampler=sampler)

# Without dropout, the losses are the same on any number of ranks.
model = AutoModelForCausalLM.from_pretrained(args.model, attn_pdrop=0, embd_pdrop=0, resid_pdrop=0)
optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr)
warmup = torch.optim.lr_scheduler.LinearLR(optimizer, start_factor=0.2, total_iters=8)
model, optimizer = shardwise.torch.shard(
    model.train(), optimizer, args.stage, max_grad_norm=1.0, units=type(model.transformer.h[0])
)

checkpoint, done = args.out / "checkpoint", 0
if shardwise.latest_checkpoint(args.out):
    extra = shardwise.torch.load(checkpoint, model, optimizer)
    sampler.load_state_dict(extra["sampler"])
    warmup.load_state_dict(extra["warmup"])
    done = extra["steps"]


def batches() -> Iterator[torch.Tensor]:
    for epoch in itertools.count(sampler.epoch):
        sampler.set_epoch(epoch)
        yield from loader


for batch in itertools.islice(batches(), max(0, args.steps - done)):
    loss = model(batch, labels=batch, use_cache=False).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    warmup.step()

    done += 1
    dist.all_reduce(mean := loss.detach(), dist.ReduceOp.AVG)
    if rank == 0:
        print(f"step {done} loss {mean:.6f}", flush=True)

extra = {"steps": done, "sampler": sampler.state_dict(), "warmup": warmup.state_dict()}
shardwise.torch.save(checkpoint, model, optimizer, extra=extra)
dist.destroy_process_group()

if rank == 0:
    model.config.save_pretrained(args.out / "model")
    tokenizer.save_pretrained(args.out / "model")
    shardwise.Checkpoint(checkpoint).consolidate(args.out / "model" / "model.safetensors")
