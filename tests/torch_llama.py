"""`support.tiny` in PyTorch, split as torchtitan splits a Llama, and the collectives that it issues."""

from collections import Counter

import torch
from torch import distributed, nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, parallel
from torch.nn import functional
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode

HIDDEN, HEAD, KEYS, FFN, VOCAB = 64, 16, 32, 256, 128


def linear(inputs, outputs):
    return nn.Linear(inputs, outputs, bias=False)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.out = (linear(HIDDEN, width) for width in (HIDDEN, KEYS, KEYS, HIDDEN))

    def forward(self, x):
        q, k, v = (project(x).unflatten(-1, (-1, HEAD)).transpose(1, 2) for project in (self.q, self.k, self.v))
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return self.out(mixed.transpose(1, 2).flatten(2))


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = linear(HIDDEN, FFN), linear(HIDDEN, FFN), linear(FFN, HIDDEN)

    def forward(self, x):
        return self.down(functional.silu(self.gate(x)) * self.up(x))


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.attn_norm, self.attn, self.mlp_norm, self.mlp = nn.RMSNorm(HIDDEN), Attention(), nn.RMSNorm(HIDDEN), Mlp()

    def forward(self, x):
        x = x + self.attn(self.attn_norm(x))
        return x + self.mlp(self.mlp_norm(x))


def split_tensors(model, mesh):
    embedding, *layers, head = model
    along_sequence = Shard(1)
    rows = parallel.RowwiseParallel(input_layouts=Replicate(), output_layouts=along_sequence)
    parallel.parallelize_module(embedding, mesh, rows)
    for layer in layers:
        plan = {name: parallel.SequenceParallel() for name in ("attn_norm", "mlp_norm")}
        plan |= {
            name: parallel.PrepareModuleInput(input_layouts=along_sequence, desired_input_layouts=Replicate())
            for name in ("attn", "mlp")
        }
        plan |= {name: parallel.ColwiseParallel() for name in ("attn.q", "attn.k", "attn.v", "mlp.gate", "mlp.up")}
        plan |= {name: parallel.RowwiseParallel(output_layouts=along_sequence) for name in ("attn.out", "mlp.down")}
        parallel.parallelize_module(layer, mesh, plan)
    logits = parallel.ColwiseParallel(input_layouts=along_sequence, output_layouts=Shard(-1), use_local_output=False)
    parallel.parallelize_module(head, mesh, {"0": parallel.SequenceParallel(), "1": logits})


class Recorder(TorchDispatchMode):
    """Counts collectives by their kind and the bytes of their input."""

    def __init__(self):
        super().__init__()
        self.issued = Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented  # it comes back here as local tensors and collectives
        name = function.overloadpacket.__name__.replace("_", "")
        kinds = [kind for kind in ("ALL_GATHER", "REDUCE_SCATTER", "ALL_REDUCE", "ALL_TO_ALL") if _spells(name, kind)]
        if kinds and "c10d" in function.namespace:
            in_place = function.namespace == "c10d"
            given = args[0] if not in_place else args[0][0] if kinds == ["ALL_REDUCE"] else args[1]
            self.issued[kinds[0], given.nbytes] += 1
        return function(*args, **kwargs or {})


def _spells(name, kind):
    return name.startswith(kind.lower().replace("_", ""))


def issued_collectives(replicas, shards, tp, microbatches):
    distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=replicas * shards * tp)
    try:
        mesh = distributed.init_device_mesh("cpu", (replicas, shards, tp), mesh_dim_names=("replica", "shard", "tp"))
        head = nn.Sequential(nn.RMSNorm(HIDDEN), linear(HIDDEN, VOCAB))
        model = nn.Sequential(nn.Embedding(VOCAB, HIDDEN), *(Layer() for _ in range(4)), head)
        if tp > 1:
            split_tensors(model, mesh["tp"])
        settings = {
            "mesh": mesh["replica", "shard"] if replicas > 1 else mesh["shard"],
            "mp_policy": MixedPrecisionPolicy(torch.bfloat16, torch.float32),
        }
        for unit in model:
            fully_shard(unit, reshard_after_forward=unit is not head, **settings)
        fully_shard(model, **settings)
        tokens = torch.zeros(2, 32, dtype=torch.long)
        with Recorder() as recorder, parallel.loss_parallel() if tp > 1 else torch.enable_grad():
            for _ in range(microbatches):
                functional.cross_entropy(model(tokens).flatten(0, 1).float(), tokens.flatten()).backward()
        return recorder.issued
    finally:
        distributed.destroy_process_group()
