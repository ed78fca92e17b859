"""ZeRO 3's collectives, against those that PyTorch's FSDP2 issues on its fake process group."""

from collections import Counter

import pytest
from support import read_nodes, tiny

pytestmark = pytest.mark.torch

KINDS = {"_allgather_base_": "ALL_GATHER", "_reduce_scatter_base_": "REDUCE_SCATTER", "allreduce_": "ALL_REDUCE"}


def tiny_llama():
    """The weights of `support.tiny`, each used once; how they are combined does not change FSDP's traffic."""
    from torch import nn

    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.norms = nn.ModuleList(nn.RMSNorm(64) for _ in range(2))
            shapes = [(64, 64), (64, 32), (64, 32), (64, 64), (64, 256), (64, 256), (256, 64)]
            self.linears = nn.ModuleList(nn.Linear(*shape, bias=False) for shape in shapes)

        def forward(self, x):
            q, k, v, out, gate, up, down = self.linears
            h = self.norms[0](x)
            x = x + out(q(h) * (k(h) * v(h)).repeat(1, 1, 2))
            h = self.norms[1](x)
            return x + down(gate(h) * up(h))

    head = nn.Sequential(nn.RMSNorm(64), nn.Linear(64, 128, bias=False))
    return nn.Sequential(nn.Embedding(128, 64), *(Layer() for _ in range(4)), head)


def issued_by_fsdp2(replicas, shards, microbatches):
    """With torchtitan's units and dtypes."""
    import torch
    from torch import distributed
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
    from torch.testing._internal.distributed.fake_pg import FakeStore
    from torch.utils._python_dispatch import TorchDispatchMode

    issued = Counter()

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function.namespace == "c10d":
                kind = KINDS[function.overloadpacket.__name__]
                issued[kind, (args[0][0] if kind == "ALL_REDUCE" else args[1]).nbytes] += 1
            return function(*args, **kwargs or {})

    distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=replicas * shards)
    try:
        mesh = distributed.init_device_mesh("cpu", (replicas, shards), mesh_dim_names=("replica", "shard"))
        settings = {
            "mesh": mesh if replicas > 1 else mesh["shard"],
            "mp_policy": MixedPrecisionPolicy(torch.bfloat16, torch.float32),
        }
        model = tiny_llama()
        for unit in model:
            fully_shard(unit, reshard_after_forward=unit is not model[-1], **settings)
        fully_shard(model, **settings)
        with Recorder():
            for _ in range(microbatches):
                model(torch.zeros(2, 32, dtype=torch.long)).sum().backward()
    finally:
        distributed.destroy_process_group()
    return issued


@pytest.mark.parametrize(("replicas", "shards", "microbatches"), [(1, 4, 1), (1, 8, 3), (2, 4, 2)])
def test_kind_count_and_bytes(generate, replicas, shards, microbatches):
    gpus = replicas * shards
    job = tiny(gpus=gpus, dp=gpus, zero=3, shard_group=shards, global_batch=2 * gpus * microbatches)
    nodes = read_nodes(generate(**job), 0)
    ours = Counter((n.kind, n["comm_size"]) for n in nodes if n.name.startswith("mb") and "pg_name" in n.attrs)
    assert ours == issued_by_fsdp2(replicas, shards, microbatches)
