"""shardwise run -n 2 -- python train_torch.py"""

import torch
import torch.distributed as dist
from torch import nn

import shardwise.torch

dist.init_process_group("shardwise")
torch.manual_seed(dist.get_rank())  # Each rank has its own data. The weights are rank 0's.

model = nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 1))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
model, optimizer = shardwise.torch.shard(model, optimizer, stage=2, max_grad_norm=1.0)

for step in range(201):
    x = torch.randn(32, 8)
    loss = nn.functional.mse_loss(model(x), x.sum(1, keepdim=True))
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 100 == 0 and dist.get_rank() == 0:
        print(f"step {step} loss {loss.item():.3f}")

dist.destroy_process_group()
