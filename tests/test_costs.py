"""Kernel times, collective times and memory, against arithmetic by hand."""

import pytest
from support import FREE_COMPUTE, read_nodes, tiny

import stg

H100 = {"model": "llama3-8b", "topology": "dgx-h100"}
TOKENS, HIDDEN, FFN, VOCAB = 8192, 4096, 14336, 128_256


def activations(**job):
    return stg.estimate(**job).memory_bytes["activations"]


def test_a_product_is_bound_by_compute_and_a_norm_by_memory(generate):
    nodes = {node.name: node for node in read_nodes(generate(**H100, gpus=1, dp=1, set={"layers": 1}), 0)}
    down, norm, wgrad = (nodes[f"mb1.layer0.mlp.{name}"] for name in ("down.fwd", "norm.fwd", "down.wgrad"))
    assert down["num_ops"] == 2 * TOKENS * FFN * HIDDEN
    assert down["tensor_size"] == 2 * (TOKENS * FFN + FFN * HIDDEN + TOKENS * HIDDEN)
    assert down.micros == pytest.approx(down["num_ops"] / (989e6 * 0.8) + 2.5, abs=1)
    assert norm["tensor_size"] == 2 * (2 * TOKENS * HIDDEN + HIDDEN)
    assert norm.micros == pytest.approx(norm["tensor_size"] / (3350e3 * 0.8) + 2.5, abs=1)
    # It adds into the fp32 gradient, which it therefore reads and writes.
    assert wgrad["tensor_size"] == 2 * (TOKENS * FFN + TOKENS * HIDDEN) + 8 * FFN * HIDDEN


def test_remainders_of_microseconds_are_carried(generate):
    job = tiny(gpus=1, dp=1, global_batch=16, set=FREE_COMPUTE | {"topology.device.kernel_latency": 1.4})
    nodes = read_nodes(generate(**job), 0)
    assert {node.micros for node in nodes} == {1, 2}
    assert sum(node.micros for node in nodes) == pytest.approx(1.4 * len(nodes), abs=0.5)


def test_the_estimate_reduces_tier_by_tier():
    changes = FREE_COMPUTE | {"layers": 1, "framework.overlap_grad_reduce": False}
    estimate = stg.estimate(**H100, gpus=16, dp=16, zero=0, set=changes)
    size = 4 * estimate.parameters
    assert estimate.step_time_s == pytest.approx(2 * size * 7 / 8 / 360e9 + 2 * size / 8 / 2 / 46e9, rel=0.002)


@pytest.mark.parametrize(
    ("job", "weights", "gradients", "optimizer"),
    [({"zero": 0}, 2, 4, 12), ({"zero": 1}, 2, 4, 12 / 8), ({"zero": 0, "dtype": "fp32"}, 4, 4, 8)],
)
def test_bytes_for_each_parameter(job, weights, gradients, optimizer):
    estimate = stg.estimate(**H100, gpus=8, dp=8, **job)
    each = {part: size / 8_030_261_248 for part, size in estimate.memory_bytes.items() if part != "activations"}
    assert each == pytest.approx({"weights": weights, "gradients": gradients, "optimizer": optimizer}, rel=1e-5)
    assert estimate.peak_memory_bytes == sum(estimate.memory_bytes.values())


@pytest.mark.parametrize(("tp", "sequence_parallel"), [(1, False), (4, True), (4, False)])
def test_what_a_layer_saves_for_backward(tp, sequence_parallel):
    outside_products = 4 * HIDDEN * 2  # each norm's input and output
    inside = (2 * HIDDEN + 2 * 1024 + 3 * FFN) * 2 + 32 * 4  # q, context, k, v; gate, up, product; log-sum-exp
    expected = TOKENS * (outside_products // (tp if sequence_parallel else 1) + inside // tp)
    job = H100 | {"gpus": tp, "tp": tp, "sequence_parallel": sequence_parallel}
    assert activations(**job, set={"layers": 3}) - activations(**job, set={"layers": 2}) == expected


def test_the_logits_are_the_peak_of_a_shallow_model():
    """bf16 logits or their gradient, beside the fp32 exponentials."""
    job = H100 | {"gpus": 1, "dp": 1}
    more = activations(**job, set={"layers": 1, "vocab": 2 * VOCAB}) - activations(**job, set={"layers": 1})
    assert more == TOKENS * VOCAB * (2 + 4)


@pytest.mark.parametrize(("plan", "in_flight"), [({}, 4), ({"schedule": "gpipe"}, 16), ({"vpp": 2}, 5.5)])
def test_microbatches_in_flight_on_the_first_stage(plan, in_flight):
    """1F1B holds p, GPipe all, and interleaving p (1 + (p - 1) / (p v)): Korthikanti et al. 2022."""
    layer = TOKENS * ((6 * HIDDEN + 2 * 1024 + 3 * FFN) * 2 + 32 * 4)
    job = H100 | {"gpus": 4, "pp": 4, "global_batch": 16} | plan
    sizes = [activations(**job, set={"layers": layers, "vocab": 128}) for layers in (32, 40)]
    assert (sizes[1] - sizes[0]) / (2 * layer) == pytest.approx(in_flight, rel=1e-3)


def test_a_tied_table_is_held_once_or_on_both_ends():
    whole = stg.estimate(model="llama3.2-1b", gpus=1, dp=1, zero=0)
    assert whole.memory_bytes["weights"] == 2 * 1_235_814_400
    split = stg.estimate(model="llama3.2-1b", gpus=2, pp=2, zero=0)
    assert split.memory_bytes["weights"] == pytest.approx(1_235_814_400 + VOCAB * 2048, rel=1e-5)
