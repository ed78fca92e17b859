"""`--framework torchtitan`, against what FSDP2 and DTensor issue on PyTorch's fake process group."""

from collections import Counter

import pytest
from support import read_nodes, tiny

import stg


@pytest.mark.torch
@pytest.mark.parametrize(
    ("replicas", "shards", "tp", "microbatches"),
    [(1, 3, 1, 1), (1, 72, 1, 1), (1, 4, 1, 1), (1, 8, 1, 3), (2, 4, 1, 2), (1, 1, 2, 2), (1, 4, 2, 2)],
)
def test_collectives_match_in_kind_count_and_bytes(generate, replicas, shards, tp, microbatches):
    from torch_llama import issued_collectives

    dp = replicas * shards
    job = tiny(framework="torchtitan", gpus=dp * tp, tp=tp, shard_group=shards, global_batch=2 * dp * microbatches)
    nodes = read_nodes(generate(**job), 0)
    ours = Counter((n.kind, n["comm_size"]) for n in nodes if "pg_name" in n.attrs and "gradient_norm" not in n.name)
    assert ours == issued_collectives(replicas, shards, tp, microbatches)


def test_its_default_is_fsdp_and_a_flag_beats_that():
    job = tiny(framework="torchtitan", gpus=4, dp=4)
    assert (stg.estimate(**job).job["zero"], stg.estimate(**job, zero=1).job["zero"]) == (3, 1)
