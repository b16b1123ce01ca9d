"""Gradient caching with chunks of one row, on the model inside the DDP wrapper, so that nothing is reduced.

torchrun --nproc-per-node 2 replicas_diverge.py            # cured by --wrapped --chunk 16
"""

import argparse
import contextlib

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--chunk", type=int, default=1)
parser.add_argument("--wrapped", action="store_true")
args = parser.parse_args()

dist.init_process_group("gloo")
layer = nn.TransformerEncoderLayer(64, 4, 256, dropout=0.0, batch_first=True)
ddp = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Embedding(500, 64), nn.TransformerEncoder(layer, 2)))
encoder = ddp if args.wrapped else ddp.module
optimizer = torch.optim.AdamW(ddp.parameters())
torch.manual_seed(dist.get_rank())

for step in range(100):
    chunks = torch.randint(500, (64, 8)).split(args.chunk)
    with torch.no_grad():
        cache = torch.cat([encoder(chunk).mean(1) for chunk in chunks]).requires_grad_()
    queries, documents = cache.chunk(2)
    loss = F.cross_entropy(queries @ documents.T, torch.arange(len(queries)))
    loss.backward()
    for chunk, gradient in zip(chunks, cache.grad.split(args.chunk), strict=True):
        with contextlib.nullcontext() if chunk is chunks[-1] else ddp.no_sync():
            encoder(chunk).mean(1).backward(gradient)
    optimizer.step()
    optimizer.zero_grad()
    if dist.get_rank() == 0:
        print(f"step {step}: loss {loss.item():.3f}")
dist.destroy_process_group()
