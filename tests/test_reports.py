"""`stg report`, `stg collective` and `stg compare`."""

import csv
import json
import tracemalloc

import pytest
from capture_files import SIDE, Kineto, host_trace, save_ranks
from support import FREE_COMPUTE, RECORDINGS, needs_shared, run_stg, tiny
from test_import import PRODUCT
from test_import_samples import CAPTURES, EXPECTED, KINDS

import stg

PARTS = ("compute_us", "exposed_comm_us", "exposed_copy_us", "idle_us")


def one_rank(path, *kernels):
    trace = Kineto()
    for name, start, duration, *rest in kernels:
        trace.kernel(name, start, duration, *rest)
    return trace.save(path)


def test_overlapped_and_exposed_time_of_a_capture_with_no_rank(tmp_path):
    (rank,) = stg.report(one_rank(tmp_path / "in", ("gemm", 0, 10), ("ncclKernel_AllReduce", 5, 15, SIDE))).ranks
    assert [rank[key] for key in ("rank", "duration_us", "overlapped_comm_us", *PARTS)] == [0, 20, 5, 10, 10, 0, 0]


def test_syncs_and_annotations_are_not_work_and_copies_are_no_kernels(tmp_path):
    trace = Kineto()
    trace.op("aten::mm", 0, 5, [[100, 200], [200, 50]])
    trace.kernel("nvjet", 10, 20, launch=1)
    trace.kernel("Memcpy HtoD", 25, 15, SIDE, launch=6, cat="gpu_memcpy", bytes=3000)
    trace.kernel("__amd_rocclr_fill", 100, 10, launch=90)
    (
        trace.kernel("nccl:all_reduce", 0, 500, cat="gpu_user_annotation"),
        trace.kernel("Stream Sync", 0, 500, cat="cuda_sync"),
    )
    report = stg.report(trace.save(tmp_path / "in"))
    assert [report.ranks[0][key] for key in PARTS] == [30, 0, 10, 60] and report.gpu_utilisation == pytest.approx(0.4)
    assert (report.kernel_count, report.kernel_time_us, report.comm_kernel_count) == (2, 30, 0)
    assert report.top_kernels[0]["flops_per_s"] == pytest.approx(2 * 100 * 200 * 50 / 20e-6)
    assert report.memory_transfers == ({"name": "Memcpy HtoD", "count": 1, "bytes": 3000, "time_us": 15},)
    # The GPU is free from 40 us, and the launch returns at 91.
    assert report.launch_overhead["starved_us"] == report.recommendations[0]["max_saving_us"] == 51


def test_one_graph_launch_with_five_kernels(tmp_path):
    trace = Kineto()
    launch = trace.call("cudaGraphLaunch", 0)
    for n in range(5):
        trace.kernel(f"k{n}", 10 * n + 5, 9 - n, correlation=launch)
    report = stg.report(trace.save(tmp_path / "in"))
    assert [row["name"] for row in report.top_kernels] == [f"k{n}" for n in range(5)]
    assert report.launch_overhead["launches"] == 1 and report.critical_path["time_us"] == report.duration_us == 45


@pytest.mark.parametrize(
    "name", ["void vllm::cross_device_reduce_1stage<half, 8>(int)", "MULTIMEM_ALL_REDUCE_kernel", "RCCL_AllReduce"]
)
def test_an_engines_own_all_reduce_is_communication_of_unknown_size(tmp_path, name):
    path = one_rank(tmp_path / "in", (name, 0, 10), ("void softmax<cub::BlockAllReduce>()", 10, 10))
    (row,) = stg.collective(path).collectives
    assert (row["operation"], row["count"], row["bytes"], row["time_us"], row["waiting_us"]) == (
        "all_reduce",
        1,
        None,
        10,
        None,
    )
    assert stg.report(path).comm_kernel_count == 1


def late_rank_2(trace, rank):
    trace.kernel("gemm", 0, 90 if rank == 2 else 30)
    trace.collective("allreduce", 1024, range(4), 90 if rank == 2 else 30, 10 if rank == 2 else 70)


def test_a_ring_all_reduce_and_the_rank_that_comes_late(tmp_path):
    folder = save_ranks(tmp_path / "in", 4, late_rank_2)
    result = stg.collective(folder, operation="AllReduce")
    (row,) = result.collectives
    assert result.traffic == tuple((rank, (rank + 1) % 4, 6144) for rank in range(4))
    assert (row["count"], row["bytes"], row["waiting_us"], row["transfer_us"], row["slowest_rank"]) == (
        4,
        16384,
        180,
        40,
        2,
    )
    assert (row["algorithm_bytes_per_s"], row["bus_bytes_per_s"]) == pytest.approx((4096 / 10e-6, 6144 / 10e-6))
    assert (
        result.sizes == ({"up_to_bytes": 4096, "count": 4, "time_us": 220},)
        and "rank 2" in result.recommendations[0]["advice"]
    )
    assert [(tier["tier"], tier["bytes"]) for tier in result.tiers] == [("scale_up", 4 * 6144)]
    assert stg.collective(folder, operation="all-gather").collectives == ()
    bundle = stg.collective(stg.import_captures(folder, output=tmp_path / "bundle").output)
    assert bundle.traffic == result.traffic and bundle.collectives[0]["slowest_rank"] == 2
    assert bundle.collectives[0]["waiting_us"] == 180


def test_the_bubble_of_1f1b_with_equal_stages_and_free_links(tmp_path):
    links = {f"topology.scale_up.{key}": value for key, value in (("bandwidth", 1e9), ("latency", 0))}
    sizes = {"layers": 400, "topology.device.kernel_latency": 10}
    job = tiny(gpus=4, pp=4, global_batch=16, set=FREE_COMPUTE | links | sizes)
    assert stg.report(stg.generate(**job, output=tmp_path / "b").output).pipeline_bubble == pytest.approx(
        3 / 11, abs=0.003
    )


@pytest.mark.parametrize(
    "plan",
    [
        {"tp": 2, "pp": 4, "vpp": 2, "topology": "dgx-h100"},
        {"pp": 2, "schedule": "zbv", "stragglers": {3: 2}},
        {"dp": 16, "framework": "torchtitan", "offload_optimizer": True},
        {"model": "mixtral-8x7b", "pp": 2, "ep": 4, "schedule": "dualpipev"},
    ],
)
def test_a_bundles_parts_add_up_and_its_path_and_memory_reach_their_totals(tmp_path, plan):
    bundle = stg.generate(**tiny(gpus=16, global_batch=64, set={"layers": 8}) | plan, output=tmp_path / "b")
    report, simulation = stg.report(bundle.output), stg.simulate(bundle.output)
    for rank, simulated in zip(report.ranks, simulation.ranks, strict=True):
        assert sum(rank[key] for key in PARTS) == pytest.approx(rank["duration_us"]) == simulated.finish_ns / 1e3
        assert rank["compute_us"] == pytest.approx(simulated.compute_ns / 1e3, abs=1)
    assert report.critical_path["time_us"] == pytest.approx(report.duration_us, rel=0.01) and not report.warnings
    assert max(point["bytes"] for point in report.memory_over_time) == pytest.approx(
        bundle.estimate.peak_memory_bytes, rel=0.03
    )
    assert "stragglers" not in plan or 3 in report.critical_path["ranks"]


def test_traffic_is_shared_out_between_the_tiers(tmp_path):
    job = tiny(gpus=16, dp=16, zero=0, topology="dgx-h100", set={"framework.log_every_step": False})
    bundle = stg.generate(**job, output=tmp_path / "b")
    gradients = 4 * bundle.estimate.parameters
    loads = {tier["tier"]: tier["busiest_rank_bytes"] for tier in stg.collective(bundle.output).tiers}
    assert loads == pytest.approx({"scale_up": 2 * 7 / 8 * gradients, "scale_out": gradients / 8}, rel=0.01)


def test_the_roofline_does_not_inflate_a_slow_ranks_flops(tmp_path):
    def flops(**options):
        bundle = stg.generate(**tiny(gpus=2, dp=2, compute="roofline", **options), output=tmp_path / "b")
        row = next(row for row in stg.report(bundle.output).kernel_classes if row["name"] == "gemm")
        return row["flops_per_s"] * row["time_us"]

    assert flops(stragglers={1: 3}) == pytest.approx(flops(), rel=0.02)


def test_other_tools_bundles_and_host_traces(tmp_path):
    recorded = json.loads((RECORDINGS / "finishes/late-rank/recorded.json").read_text())
    assert stg.report(RECORDINGS / "finishes/late-rank/workload.0.et").duration_us * 1e3 == max(recorded["finish_ns"])
    assert stg.report(host_trace(tmp_path / "host", "1.0.1", PRODUCT)).kernel_count == 2
    run = run_stg("report", RECORDINGS / "broken/crossed-collectives")
    assert run.returncode == 1 and "would not finish" in run.stderr


def test_compare_by_kernel_and_as_a_check(tmp_path):
    before = one_rank(tmp_path / "a", ("same", 0, 50), ("changed", 50, 50))
    after = one_rank(tmp_path / "b", ("same", 0, 50), ("changed", 50, 70), ("new", 120, 5))
    result = stg.compare(before, after)
    assert [row["speedup"] for row in result.traces] == [1, 0.8]
    assert [(row["name"], row["change_us"]) for row in result.changes] == [("changed", 20), ("new", 5)]
    statuses = [
        run_stg("compare", *arguments).returncode
        for arguments in (
            (before, after, "--fail-over", "24%"),
            (before, after, "--fail-over", 25),
            (after, before, "--fail-over", 0),
            (before, after, "--metric", "memory", "--fail-over", 5),
        )
    ]
    assert statuses == [1, 0, 0, 2]


def test_a_synthetic_and_a_real_trace_compare_by_class_and_by_step(tmp_path):
    trace = Kineto()
    for step in range(2):
        trace.op(f"ProfilerStep#{step}", 100 * step, 99), trace.kernel("cutlass_x", 100 * step, 100, launch=100 * step)
    trace.events.append({"ph": "i", "name": "[memory]", "args": {"Device Type": 1, "Total Allocated": 4096}})
    real, bundle = trace.save(tmp_path / "real"), stg.generate(**tiny(gpus=2, dp=2), output=tmp_path / "b")
    result = stg.compare(real, bundle.output)
    assert (
        result.traces[0]["value"] == 100
        and {"by": "class", "name": "gemm", "first_us": 100}.items()
        <= next(row for row in result.changes if row["name"] == "gemm").items()
    )
    values = {
        metric: [row["value"] for row in stg.compare(real, bundle.output, metric=metric).traces]
        for metric in ("memory", "throughput")
    }
    assert values["memory"] == [4096, bundle.estimate.peak_memory_bytes] and values["throughput"][0] is None
    assert "unknown" in run_stg("compare", real, bundle.output, "--metric", "throughput").stdout


def test_names_stay_text_and_the_input_is_not_overwritten(tmp_path):
    path = one_rank(tmp_path / "in.json", ("=cmd|\x1b[2J\nx", 0, 10))
    assert "=cmd|\\x1b[2J\\nx" in run_stg("report", path).stdout
    assert run_stg("report", path, "-o", tmp_path / "out.csv").returncode == 0
    with open(tmp_path / "out.csv", newline="") as file:
        assert next(csv.DictReader(file))["name"].startswith("'=cmd")
    assert run_stg("report", tmp_path, "-o", path).returncode == 2
    assert json.loads(run_stg("report", path, "--format", "json").stdout)["kernel_count"] == 1


def test_memory_does_not_grow_with_the_ranks(tmp_path):
    def fill(trace, rank):
        for n in range(1500):
            trace.op("aten::add", 10 * n, 5), trace.kernel("add", 10 * n + 2, 5, launch=10 * n + 1)

    def peak_bytes(ranks):
        folder = save_ranks(tmp_path / str(ranks), ranks, fill)
        tracemalloc.start()
        stg.report(folder)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak

    peak_bytes(1)
    assert peak_bytes(16) < 1.15 * peak_bytes(2)


@needs_shared
@pytest.mark.parametrize(
    "name", [name for name, entry in EXPECTED.items() if "kernel_time_us" in entry and name != "_about"]
)
def test_counts_and_sums_of_every_sample(name):
    report, expected = stg.report(CAPTURES / name), EXPECTED[name]
    assert (report.kernel_count, report.kernel_time_us) == pytest.approx(
        (expected["kernels"], expected["kernel_time_us"]), abs=1e-3
    )
    custom = 73 * ("b200" in name)  # multimem_all_reduce_kernel
    assert report.comm_kernel_count == expected["nccl_kernels"] + custom
    assert custom or report.comm_kernel_time_us == pytest.approx(expected["nccl_kernel_time_us"], abs=1e-3)
    copies = sum(row["count"] for row in report.memory_transfers if "Memcpy" in row["name"])
    assert copies == expected["memcpys"]


@needs_shared
def test_the_ddp_capture_against_tracelens():
    path = CAPTURES / "kineto/a100-ddp-nccl-meta"
    (rank,) = stg.report(path).ranks
    assert [rank[key] / 1e3 for key in PARTS] == pytest.approx([116.05, 39.53, 1.92, 503.05], rel=0.005)
    expected = EXPECTED["kineto/a100-ddp-nccl-meta/rank0.json.gz"]["collectives_on_kernels"]
    rows = {row["operation"].upper(): (row["count"], row["bytes"]) for row in stg.collective(path).collectives}
    assert rows == {KINDS[name]: (entry["count"], entry["in_bytes"]) for name, entry in expected.items()}


def test_a_causal_flag_after_a_dropout_of_zero_halves_attentions_flops(tmp_path):
    trace, shape = Kineto(), [1, 2, 1024, 64]
    arguments = {"Input Dims": [shape] * 3 + [[]] * 2, "Input type": ["c10::BFloat16"] * 3 + ["Scalar"] * 2}
    arguments["Concrete Inputs"] = ["", "", "", "0.", "True"]
    trace.event("cpu_op", "aten::_scaled_dot_product_flash_attention", 0, 5, **arguments)
    trace.kernel("flash_fwd_kernel", 10, 100, launch=1)
    rate = stg.report(trace.save(tmp_path / "in")).top_kernels[0]["flops_per_s"]
    assert rate == pytest.approx(2 * 2 * 2 * 1024 * 512 * 64 / 100e-6)


def test_more_steps_of_the_same_run_are_no_regression(tmp_path):
    for steps in (1, 4):
        trace = Kineto()
        for step in range(steps):
            trace.op(f"ProfilerStep#{step}", 200 * step, 200, cat="user_annotation")
            trace.kernel("gemm", 200 * step + 90, 100, launch=200 * step + 80)
        trace.save(tmp_path / f"{steps}.json")
    result = stg.compare(tmp_path / "1.json", tmp_path / "4.json", fail_over=1)
    assert [row["time_us"] for row in result.traces] == [100, 100] and not result.regressed
    assert "pauses between steps are left out" in result.warnings[0]


def test_a_late_rank_can_cost_all_that_the_others_wait(tmp_path):
    def fill(trace, rank):
        trace.kernel("gemm", 0, 100 + 80 * rank)
        trace.collective("allreduce", 1024, [0, 1], 100 + 80 * rank, 90 - 80 * rank)

    advice = stg.collective(save_ranks(tmp_path / "in", 2, fill)).recommendations[0]
    assert (advice["measured_us"], advice["max_saving_us"]) == (40, 80)


def test_a_guessed_group_is_said_to_be_one(tmp_path):
    trace = one_rank(tmp_path / "in", ("_Z23ncclDevKernel_AllReducev", 0, 10))
    assert "taken to be among all ranks" in stg.collective(trace).warnings[0]
