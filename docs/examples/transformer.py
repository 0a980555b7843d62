"""Train a small BERT-shaped transformer with its gradients on synthesized schedules.

torchrun --nproc-per-node 4 transformer.py ddp      # or fsdp, or group
SYNTH_DISABLE=1 torchrun --nproc-per-node 4 transformer.py ddp      # the same losses from stock PyTorch
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import synth.torch

WORDS, LENGTH, WIDTH, HEADS, LAYERS, BATCH = 31, 12, 32, 4, 2, 8
MASK = WORDS


class Bert(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(WORDS + 1, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, HEADS, 4 * WIDTH, 0.0, "gelu", batch_first=True)
            for _ in range(LAYERS)
        )
        self.head = nn.Linear(WIDTH, WORDS)

    def forward(self, tokens):
        hidden = self.words(tokens) + self.places.weight
        for layer in self.layers:
            hidden = layer(hidden)
        return self.head(hidden.flatten(0, 1))


def build(device, dtype=torch.float32):
    torch.manual_seed(0)
    return Bert().to(device, dtype)


def shard(model, mesh):
    for module in *model.layers, model:
        fully_shard(module, mesh=mesh)
    return model


def train(model, device, steps=20, optimizer=None):
    """Yield each step's loss, as the mean over the ranks. The task is to restore runs of numbers."""
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.3, momentum=0.5)
    random = torch.Generator().manual_seed(dist.get_rank())
    for _ in range(steps):
        text = (torch.randint(WORDS, (BATCH, 1), generator=random) + torch.arange(LENGTH)) % WORDS
        masked = text.masked_fill(torch.rand(text.shape, generator=random) < 0.15, MASK)
        guesses = model(masked.to(device)).float()
        loss = nn.functional.cross_entropy(guesses, text.to(device).flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        total = loss.detach().clone()
        dist.all_reduce(total)
        yield total.item() / dist.get_world_size()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("way", choices=["ddp", "fsdp", "group"])
    way = parser.parse_args().way
    device, stock = torch.device("cpu"), "gloo"
    if torch.cuda.is_available():
        device, stock = torch.device("cuda", int(os.environ["LOCAL_RANK"])), "nccl"
        torch.cuda.set_device(device)

    dist.init_process_group("synth" if way == "group" else stock)  # either this ...
    if way == "fsdp":
        model = shard(build(device), init_device_mesh(device.type, (dist.get_world_size(),)))
    else:
        model = DistributedDataParallel(build(device))
    if way != "group":
        synth.torch.attach(model)  # ... or this

    for step, loss in enumerate(train(model, device), 1):
        if dist.get_rank() == 0:
            print(f"step {step}: loss {loss:.6f}")
    if dist.get_rank() == 0:
        for collective, traffic in synth.torch.traffic().items():
            print(f"{collective}: {traffic}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
