"""`stg calibrate`, and the logs of nccl-tests."""

import pytest
from capture_files import Kineto
from support import SHARED, needs_shared, run_stg

import stg
from stg.hardware.topology import load_topology
from stg.metrics.nccl_tests import read_nccl_log

LOGS = SHARED / "captures/nccl-tests"


def nccl_log(path, time_us, redop="sum", root=-1, parts=1, prefix="", smallest=10):
    """Of 8 GPUs in one host."""
    lines = [f"#  Rank  {n} Group  0 Pid  {n} on node device  {n} [0x10] NVIDIA H100" for n in range(8)]
    lines += ["#  size  count  type  redop  root  time  algbw  busbw #wrong  time  algbw  busbw #wrong"]
    lines += ["#  (B)  (elements)  (us)  (GB/s)  (GB/s)  (us)  (GB/s)  (GB/s)", "node:1:1 [0] NCCL INFO Connected"]
    for size in (2**n for n in range(smallest, 33)):
        rate = size / time_us(size) / 1e3
        figures = f"{time_us(size):.2f} {rate:.2f} {rate * (1.75 if parts == 1 else 0.875):.2f} N/A"
        lines.append(f"{size} {size // 4 // parts} float {redop} {root} {figures} {figures}")
    path.write_text("".join(f"{prefix}{line}\n" for line in lines))
    return path


def test_other_output_at_the_end_of_the_header_loses_no_row(tmp_path):
    log = nccl_log(tmp_path / "all_reduce.log", lambda size: 30 + size / 100e3)
    clean = read_nccl_log(log)
    log.write_text(log.read_text().replace("#wrong\n", "#wrongnode:1:1 [0] NCCL INFO Connected all rings\n"))
    assert read_nccl_log(log) == clean


def test_a_slower_machine_is_recovered_from_its_log(tmp_path):
    log = nccl_log(tmp_path / "all_gather.log", lambda size: 30 + size * 7 / 8 / 100e3, "none", parts=8, prefix=" 0: ")
    result = stg.calibrate(log, topology="dgx-h100", output=tmp_path / "ours.yaml")
    (errors,) = result.errors
    assert errors["left_out"] == 11 and errors["before"] > 0.4 and errors["after"] < 0.05
    assert {"device.gemm_efficiency", "scale_out.efficiency"} <= set(result.undetermined)
    ours, base = (load_topology(str(name)) for name in (result.output, "dgx-h100"))
    assert (ours.device, ours.tiers[1]) == (base.device, base.tiers[1])
    job = {"model": "llama3-8b", "gpus": 8, "tp": 8}
    assert (
        stg.estimate(**job, topology=result.output).step_time_s > stg.estimate(**job, topology="dgx-h100").step_time_s
    )


def test_products_that_run_above_the_presets_sustained_clock(tmp_path):
    trace, now_us = Kineto(), 0
    for side in range(4096, 16_385, 512):
        shapes = {"Input Dims": [[side, side]] * 2, "Input type": ["c10::BFloat16"] * 2}
        trace.event("cpu_op", "aten::mm", now_us, 5, **shapes)
        trace.kernel("gemm", now_us + 10, 2 * side**3 / 850e6, launch=now_us + 1)
        now_us += 20_000
    result = stg.calibrate(trace.save(tmp_path / "in.json"), topology="dgx-h100", output=tmp_path / "ours.yaml")
    assert result.errors[0]["after"] < 0.02 < 0.15 < result.errors[0]["before"] and not result.warnings


def test_large_messages_do_not_determine_the_latency_and_the_log_names_its_gpu(tmp_path):
    log = nccl_log(tmp_path / "run.log", lambda size: 60 + size / 230e3, smallest=25)
    result = stg.calibrate(log, output=tmp_path / "ours.yaml")
    assert "scale_up.latency" in result.undetermined and load_topology(str(result.output)).device.name == "H100 SXM"
    assert "H100, but nvl72 has" in stg.calibrate(log, topology="nvl72", output=result.output).warnings[0]


@needs_shared
def test_small_products_do_not_determine_the_efficiency_of_large_ones(tmp_path):
    result = stg.calibrate(*(SHARED / "captures/shapes").glob("h100-*"), output=tmp_path / "ours.yaml")
    # The fastest of them reaches 682 of 989 TFLOP/s.
    assert load_topology(str(result.output)).device.gemm_efficiency < 1.3 * 682 / 989


@pytest.mark.parametrize(
    ("columns", "operation"),
    [
        ({}, "all_reduce"),
        ({"root": 0}, "reduce"),
        ({"parts": 8}, "reduce_scatter"),
        ({"redop": "none", "root": 0}, "broadcast"),
        ({"redop": "none", "root": 0, "parts": 8}, "gather or scatter"),
    ],
)
def test_a_logs_columns_beat_its_name(tmp_path, columns, operation):
    exchanges = read_nccl_log(nccl_log(tmp_path / "all_reduce.log", lambda size: 1e6, **columns))
    assert {exchange[:3] for exchange in exchanges} == {(operation, 8, 1)} and exchanges[0][3:5] == (1024, 1e9)


def test_refusals_leave_files_alone(tmp_path):
    with pytest.raises(stg.InputError, match="all_gather or all_to_all"):
        stg.calibrate(nccl_log(tmp_path / "run.log", lambda size: 9, "none", parts=8), output=tmp_path / "ours.yaml")
    (tmp_path / "mine.yaml").write_text("name: mine")
    run = run_stg("calibrate", nccl_log(tmp_path / "run.log", lambda size: 9), "-o", tmp_path / "mine.yaml")
    assert run.returncode == 2 and (tmp_path / "mine.yaml").read_text() == "name: mine"
    assert not (tmp_path / "ours.yaml").exists()


@needs_shared
@pytest.mark.parametrize(
    ("name", "gpus", "operations"),
    [
        ("a100-2node-debug", 16, 1),
        ("a100-8gpu-old-layout", 8, 5),
        ("b200-lambda", 16, 1),
        ("dgx-h100-8gpu", 8, 1),
        ("h100-10node-80gpu", 80, 5),
        ("h100-1node-4gpu", 4, 5),
        ("h100-1node-8gpu", 8, 5),
        ("h100-2node-16gpu", 16, 2),
    ],
)
def test_other_peoples_logs(name, gpus, operations):
    exchanges = [exchange for path in (LOGS / name).iterdir() for exchange in read_nccl_log(path)]
    assert {one.gpus for one in exchanges} == {gpus} and len({one.operation for one in exchanges}) == operations


@needs_shared
def test_the_h100_logs(tmp_path):
    result = stg.calibrate(*LOGS.glob("*h100*"), topology="dgx-h100", output=tmp_path / "ours.yaml")
    assert result.errors[0]["after"] < min(result.errors[0]["before"], 0.1)
    assert any("the run failed" in warning for warning in result.warnings)
