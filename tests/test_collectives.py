"""The inferred collectives, against those that Megatron-Core issues."""

import pytest
from support import HIDDEN_STATE_BYTES, ancestors, read_all, read_json, read_nodes, tiny, traffic

A = 8192 * 4096 * 2  # one hidden state of Llama 3 8B, in bytes
LAYER_PARAMETERS = 218_112_000
LLAMA = {"model": "llama3-8b", "collectives": "logical"}


def halves(nodes):
    """The nodes of microbatch 0: forward, then backward."""
    own = [node for node in nodes if node.name.startswith("mb0.")]
    turn = next(n for n, node in enumerate(own) if node.name.endswith("loss.dgrad"))
    return own[:turn], own[turn:]


def members(folder, node):
    return read_json(folder, "comm_groups.json")[node["pg_name"]]


def named(nodes, name):
    (node,) = (node for node in nodes if node.name == name)
    return node


def test_tensor_parallel_with_sequence_parallelism(generate):
    nodes = read_nodes(generate(**LLAMA, gpus=8, tp=8, global_batch=2), 3)
    forward, backward = halves(nodes)
    gather, scatter = ("ALL_GATHER", 8_388_608), ("REDUCE_SCATTER", 67_108_864)
    for layer in range(32):
        assert traffic(forward, rf"layer{layer}\.") == {gather: 2, scatter: 2}
        assert traffic(backward, rf"layer{layer}\.") == {gather: 4, scatter: 2}
    assert traffic(forward, "embedding") == {scatter: 1}
    assert traffic(backward, "embedding") == {gather: 1}
    assert traffic(forward, "head") == {gather: 1, ("ALL_REDUCE", 32_768): 3}
    assert traffic(backward, "head") == {gather: 1, scatter: 1}
    # Once a step: the norms' gradients, the gradient norm, and three for bookkeeping.
    assert traffic(nodes, "^(?!mb)") == {("ALL_REDUCE", 1_064_960): 1, ("ALL_REDUCE", 4): 4}
    assert named(nodes, "mb0.head.logits.fwd")["num_ops"] == 2 * 8192 * 4096 * 129_024 // 8


def test_tensor_parallel_without_sequence_parallelism(generate):
    nodes = read_nodes(generate(**LLAMA, gpus=4, tp=4, global_batch=1, sequence_parallel=False), 0)
    forward, backward = halves(nodes)
    reduce = ("ALL_REDUCE", A)
    assert traffic(forward, r"layer7\.") == traffic(backward, r"layer7\.") == {reduce: 2}
    assert (traffic(forward, "embedding"), traffic(backward, "embedding")) == ({reduce: 1}, {})
    assert (traffic(forward, "head"), traffic(backward, "head")) == ({("ALL_REDUCE", 32_768): 3}, {reduce: 1})
    assert traffic(nodes, "^(?!mb)") == {("ALL_REDUCE", 4): 4}


def test_learned_positions_make_the_embedding_an_all_reduce(generate):
    nodes = read_nodes(generate(model="gpt2", gpus=2, tp=2, global_batch=1), 0)
    forward, backward = halves(nodes)
    state = 1024 * 768 * 2
    assert traffic(forward, "embedding") == {("ALL_REDUCE", state): 1}
    assert traffic(backward, "embedding") == {("ALL_GATHER", state // 2): 1}
    assert traffic(nodes, r"layer3\.") == {("ALL_GATHER", state // 2): 6, ("REDUCE_SCATTER", state): 4}
    # Two norms with their biases and two output biases a layer, and the final norm. Not the positions.
    assert named(nodes, "replicated_gradients.all_reduce")["comm_size"] == (12 * 6 + 2) * 768 * 4


@pytest.mark.parametrize(("dtype", "size"), [("bf16", HIDDEN_STATE_BYTES), ("fp32", 2 * HIDDEN_STATE_BYTES)])
def test_message_sizes_are_bytes_of_the_dtype(generate, dtype, size):
    folder = generate(**tiny(gpus=2, tp=2, global_batch=2, sequence_parallel=False, dtype=dtype))
    assert traffic(read_nodes(folder, 1), r"layer2\.") == {("ALL_REDUCE", size): 4}


def test_plain_data_parallelism_reduces_fp32_gradients_once_in_buckets(generate):
    folder = generate(**LLAMA, gpus=4, dp=4, zero=0, set={"layers": 2})
    nodes = read_nodes(folder, 0)
    buckets = [node for node in nodes if node.name.startswith("bucket")]
    assert {node.kind for node in buckets} == {"ALL_REDUCE"}
    assert sum(node["comm_size"] for node in buckets) == 4 * (2 * LAYER_PARAMETERS + 2 * 128_256 * 4096 + 4096)
    assert len(buckets) > 4 and all(node["comm_size"] >= 4 * 40_000_000 for node in buckets)
    # The loss for the log. With one rank in each model-parallel group, the gradient norm needs no message.
    assert traffic(nodes, "^(?!bucket)") == {("ALL_REDUCE", 8): 1}


def test_buckets_overlap_the_last_backward_pass_only(generate):
    nodes = read_nodes(generate(**LLAMA, gpus=4, dp=4, set={"layers": 2}), 0)
    waits_for = ancestors(nodes)
    first, rest = named(nodes, "bucket0.gradients.reduce_scatter"), named(nodes, "mb1.embedding.lookup.wgrad")
    assert waits_for[first.id] >> named(nodes, "mb1.head.logits.wgrad").id & 1
    assert not waits_for[first.id] >> named(nodes, "mb1.layer1.mlp.down.dgrad").id & 1
    assert not waits_for[rest.id] >> first.id & 1
    assert waits_for[named(nodes, "adam").id] >> first.id & 1


def test_the_distributed_optimizer_scatters_fp32_and_gathers_bf16(generate):
    folder = generate(**LLAMA, gpus=12, tp=2, pp=2, set={"layers": 4})
    for rank, extra in ((1, 128_256 * 4096 // 2), (7, 128_256 * 4096 // 2 + 4096)):
        nodes = read_nodes(folder, rank)
        scatters = [node["comm_size"] // 4 for node in nodes if node.name.endswith("gradients.reduce_scatter")]
        gathers = [node["comm_size"] // 2 for node in nodes if node.name.endswith("weights.all_gather")]
        parameters = 2 * ((LAYER_PARAMETERS - 8192) // 2 + 8192) + extra
        assert 0 <= sum(scatters) - parameters < 384 * len(scatters)
        assert all(elements % 384 == 0 for elements in scatters)
        assert sorted(3 * shard for shard in gathers) == sorted(scatters)
        assert (len(scatters) > 1) == (rank == 1), "only the first stage cuts its gradients into buckets"
        assert members(folder, named(nodes, "gradient_norm.all_reduce")) == list(range(12))
        assert any(node.name == "log.loss.all_reduce" for node in nodes) == (rank == 7)


def test_a_gather_gives_the_shard_and_a_scatter_the_whole(generate):
    """A tied table of 4,096 bytes has a bucket to itself."""
    sizes = {"vocab": 32, "tied": True, "framework.vocab_multiple": 1, "framework.gradient_dtype": "bf16"}
    nodes = read_nodes(generate(**tiny(gpus=4, dp=4, set=sizes)), 0)
    assert traffic(nodes, r"bucket1\.") == {("ALL_GATHER", 1024): 1, ("REDUCE_SCATTER", 4096): 1}


@pytest.mark.parametrize("vpp", [1, 2])
def test_tied_embeddings_are_reduced_between_the_first_and_last_stage(generate, vpp):
    folder = generate(model="llama3.2-1b", gpus=8, tp=2, pp=4, vpp=vpp, global_batch=4)
    for rank, nodes in enumerate(read_all(folder)):
        tied = [node for node in nodes if node.name == "embedding.table.grad.all_reduce"]
        expected = [([rank % 2, rank % 2 + 6], 128_256 * 2048 // 2 * 4)] if rank in (0, 1, 6, 7) else []
        assert [(members(folder, node), node["comm_size"]) for node in tied] == expected


def test_ranks_are_in_megatrons_order(generate):
    folder = generate(**tiny(gpus=12, tp=2, pp=2, zero=0))
    nodes = read_nodes(folder, 9)
    assert members(folder, named(nodes, "replicated_gradients.all_reduce")) == [8, 9]
    assert members(folder, named(nodes, "bucket0.gradients.all_reduce")) == [7, 9, 11]
    assert members(folder, named(nodes, "gradient_norm.all_reduce")) == [2, 3, 8, 9]
    assert {node["comm_dst"] for node in nodes if node.kind == "SEND"} == {3}
    assert read_json(folder, "manifest.json")["ranks"][9] == {
        "rank": 9,
        "tp": 1,
        "cp": 0,
        "dp": 1,
        "pp": 1,
        "domain": 0,
    }


def test_no_group_is_of_one_or_listed_twice(generate):
    assert read_json(generate(**tiny(gpus=2, dp=2)), "comm_groups.json") == {"1": [0, 1]}


def test_backward_collectives_overlap_the_products_as_in_megatron(generate):
    nodes = read_nodes(generate(**tiny(gpus=2, tp=2, global_batch=2)), 0)
    waits_for = ancestors(nodes)
    backward = halves(nodes)[1]
    gather, dgrad, scatter, wgrad = (
        named(backward, f"mb0.layer1.mlp.{name}").id
        for name in ("norm.all_gather", "gate+up.dgrad", "norm.grad.reduce_scatter", "gate+up.wgrad")
    )

    def ordered(one, other):
        return bool(waits_for[one] >> other & 1 or waits_for[other] >> one & 1)

    assert not ordered(gather, dgrad) and not ordered(scatter, wgrad)
    assert ordered(gather, wgrad) and ordered(dgrad, scatter)


def test_other_kernel_timings_change_only_durations(generate):
    job = tiny(gpus=8, tp=2, pp=2)
    slow = job | {"set": job["set"] | {"topology.device.kernel_latency": 40}}
    for before, after in zip(read_all(generate(**job)), read_all(generate(**slow)), strict=True):
        assert [(n.name, n.deps, n.attrs) for n in before] == [(n.name, n.deps, n.attrs) for n in after]
        assert sum(n.micros for n in before) < sum(n.micros for n in after)
