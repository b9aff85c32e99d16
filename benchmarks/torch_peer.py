"""The speed peer: the paper's CIFAR-10 model as a PyTorch expert would write it today.

On a GPU it is the full-size model: torch.compile, FlexAttention, bf16 autocast and fused Adam to
train; a ring KV cache and CUDA graphs to sample. On a CPU it is a small one (see SIZES) in float32,
with torch.compile and blocked scaled-dot-product attention. Weights are random: only time is measured.
Usage: python torch_peer.py [train] [sample] [tiny]   (prints one JSON line per measurement)
With tiny it only rehearses: a very small model, which is not compiled.
"""

import json
import sys
import time

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

GPU = torch.cuda.is_available()
DEVICE, DTYPE = ("cuda", torch.bfloat16) if GPU else ("cpu", torch.float32)
SIZES = {  # layers, width, heads, feed-forward width, training batch, sampling batches
    "cuda": (12, 512, 4, 2048, 32, (1, 256)),
    "cpu": (4, 128, 4, 512, 4, (1, 16)),
    "tiny": (1, 16, 2, 16, 4, (1,)),
}
TINY = "tiny" in sys.argv
LAYERS, WIDTH, HEADS, HIDDEN, TRAIN_BATCH, SAMPLE_BATCHES = SIZES["tiny" if TINY else DEVICE]
BLOCK, LENGTH, DROPOUT = (16, 48, 0.3) if TINY else (256, 3072, 0.3)


def blocked_attention(q, k, v, block_mask):
    """Each block attends to itself and the block before. FlexAttention cannot train on a CPU."""
    q, k, v = (x.flatten(0, 1).unflatten(1, (-1, BLOCK)) for x in (q, k, v))
    first = F.scaled_dot_product_attention(q[:, :1], k[:, :1], v[:, :1], is_causal=True)
    k, v = (torch.cat([x[:, :-1], x[:, 1:]], 2) for x in (k, v))
    rest = F.scaled_dot_product_attention(q[:, 1:], k, v, block_mask)
    return torch.cat([first, rest], 1).flatten(1, 2).unflatten(0, (-1, HEADS))


attention = flex_attention if GPU else blocked_attention


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.out = nn.Linear(WIDTH, WIDTH, bias=False)
        self.up, self.down = nn.Linear(WIDTH, HIDDEN), nn.Linear(HIDDEN, WIDTH)
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)

    def project(self, x):
        return self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)

    def mix(self, x, attended):
        y = self.out(attended.transpose(1, 2).flatten(2))
        x = self.norm1(x + F.dropout(y, DROPOUT, self.training)).to(y.dtype)
        y = self.down(F.relu(self.up(x)))
        return self.norm2(x + F.dropout(y, DROPOUT, self.training)).to(y.dtype)

    def forward(self, x, mask):
        return self.mix(x, attention(*self.project(x), block_mask=mask))

    def decode(self, x, keys, values, slot, visible):
        q, k, v = self.project(x)
        keys.index_copy_(2, slot, k)
        values.index_copy_(2, slot, v)
        return self.mix(x, F.scaled_dot_product_attention(q, keys, values, visible))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(3 * 256, WIDTH)
        self.layers = nn.ModuleList(Layer() for _ in range(LAYERS))
        self.head = nn.Linear(WIDTH, 256)
        self.register_buffer("position", torch.randn(LENGTH, WIDTH))
        self.register_buffer("offset", torch.arange(LENGTH) % 3 * 256)

    def forward(self, tokens, mask):
        x = F.pad(self.embed(tokens + self.offset)[:, :-1], (0, 0, 1, 0)) + self.position
        x = F.dropout(x, DROPOUT, self.training).to(DTYPE)
        for layer in self.layers:
            x = layer(x, mask)
        return F.cross_entropy(self.head(x).float().flatten(0, 1), tokens.flatten())

    def decode(self, token, t, keys, values):
        x = self.embed(token + (t + 2) % 3 * 256) + self.position[t]
        slots = torch.arange(2 * BLOCK, device=t.device)
        held = t - (t - slots) % (2 * BLOCK)
        visible = ((held >= 0) & (held // BLOCK >= t // BLOCK - 1))[None, None, None]
        for layer, k, v in zip(self.layers, keys, values, strict=True):
            x = layer.decode(x, k, v, t % (2 * BLOCK), visible)
        probabilities = self.head(x).float().softmax(-1)
        return (probabilities / torch.empty_like(probabilities).exponential_()).argmax(-1)


def seconds(step, repeats):
    wait = torch.cuda.synchronize if GPU else lambda: None
    for _ in range(3):
        step()
    wait()
    start = time.perf_counter()
    for _ in range(repeats):
        step()
    wait()
    return (time.perf_counter() - start) / repeats


def local_mask():
    if not GPU:
        return torch.ones(BLOCK, 2 * BLOCK, dtype=torch.bool).tril(BLOCK)
    return create_block_mask(lambda b, h, q, k: (k <= q) & (k // BLOCK >= q // BLOCK - 1), None, None, LENGTH, LENGTH)


def train(batch):
    model, mask = Model().to(DEVICE), local_mask()
    compiled = torch.compile(model, disable=TINY)
    optimizer = torch.optim.Adam(model.parameters(), 1e-4, fused=True)
    tokens = torch.randint(256, (batch, LENGTH), device=DEVICE)

    def step():
        with torch.autocast(DEVICE, torch.bfloat16, enabled=GPU):
            loss = compiled(tokens, mask)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return {"job": "train", "batch": batch, "images_per_s": batch / seconds(step, 20 if GPU else 5)}


@torch.no_grad()
def sample(batch):
    model = Model().to(DEVICE, DTYPE).eval()
    shape = (batch, HEADS, 2 * BLOCK, WIDTH // HEADS)
    keys, values = ([torch.zeros(shape, device=DEVICE, dtype=DTYPE) for _ in range(LAYERS)] for _ in range(2))
    token = torch.zeros(batch, 1, dtype=torch.long, device=DEVICE)
    t = torch.zeros(1, dtype=torch.long, device=DEVICE)
    decode = torch.compile(model.decode, dynamic=False, disable=TINY)

    def step():
        token.copy_(decode(token, t, keys, values))
        t.copy_((t + 1) % LENGTH)

    if GPU:
        seconds(step, 1)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            step()
    per_batch = seconds(graph.replay if GPU else step, LENGTH) * LENGTH
    return {"job": "sample", "batch": batch, "seconds": per_batch, "images_per_s": batch / per_batch}


if __name__ == "__main__":
    jobs = set(sys.argv[1:]) - {"tiny"} or ["train", "sample"]
    if "train" in jobs:
        print(json.dumps(train(TRAIN_BATCH)), flush=True)
    if "sample" in jobs:
        for size in SAMPLE_BATCHES:
            print(json.dumps(sample(size)), flush=True)
