"""`stg kernels`, of a job and of Nsight Compute's exports."""

import csv
import gzip
import json
import os

import pytest
from support import RECORDINGS, SHARED, TINY_FLAGS, needs_shared, read_nodes, run_stg, tiny

import stg

H100 = RECORDINGS / "h100"  # from benchmarks/gpu_record.py
DETAILS = """==PROF== Connected to process 1 (a.out)
the program's own output, with "a quote
"ID","Process ID","Kernel Name","Metric Name","Metric Unit","Metric Value"
"0","1","scale","gpu__time_duration.sum","{}","{}"
"0","1","scale","dram__bytes.sum","{}","{}"
"0","1","scale","l1tex__t_bytes.sum","byte","n/a"
==PROF== Disconnected from process 1
"""
JOINED = [("us", "175.808"), ("ns", "175808"), ("ns", "175.808")]


def named(result, word):
    (row,) = (row for row in result.kernels if word in row["name"])
    return row


def test_a_jobs_kernels_add_up_to_its_trace(tmp_path):
    job = tiny(gpus=4, tp=2, pp=2, global_batch=8)
    stg.generate(**job, output=tmp_path)
    rows, nodes = stg.kernels(**job).kernels, read_nodes(tmp_path, 0) + read_nodes(tmp_path, 2)
    for key, attribute in (("flops", "num_ops"), ("bytes", "tensor_size")):
        total = sum(node[attribute] for node in nodes if node.kind == "COMP" and node["op_class"] != "idle")
        assert sum(row["calls"] * row[key] for row in rows) == pytest.approx(total, rel=0.002)


def test_what_bounds_a_kernel():
    job = {"model": "llama3-8b", "gpus": 1, "tp": 1, "topology": "dgx-h100", "prompt_len": 4096}
    result = stg.kernels(**job, mode="inference", output_len=11)
    prefill, decode = (named(result, f"{phase}.layer.mlp.down") for phase in ("prefill", "decode"))
    assert (prefill["shape"], prefill["calls"], prefill["bound"]) == ("4096 x 4096 x 14336", 32, "compute")
    assert (decode["flops"], decode["calls"], decode["bound"]) == (2 * 4096 * 14_336, 320, "memory")
    assert decode["bytes"] == 2 * (4096 * 14_336 + 4096 + 14_336) and decode["intensity"] == pytest.approx(1, 1e-3)
    assert decode["share_of_peak"] == pytest.approx(decode["bytes"] / decode["time_us"] * 1e6 / 3.35e12)
    assert {row["bound"] for row in result.kernels if row["name"].startswith("decode") and "norm" in row["name"]} == {
        "launch"
    }


def test_real_counters_give_the_flops_and_bytes_of_known_kernels():
    result = stg.kernels(H100 / "known-raw.csv.gz")
    for word, dtype in (("tst_256x128", "bf16"), ("f32f32", "fp32"), ("qqtst", "fp8")):
        row = named(result, word)
        assert (row["flops"], row["dtype"], row["bound"]) == (pytest.approx(2 * 4096**3, rel=0.005), dtype, "compute")
    square = named(result, "MulFunctor")
    assert (square["flops"], square["bytes"]) == pytest.approx((2**27, 2 * 4 * 2**27), rel=0.03)
    assert (square["bound"], named(result, "CUDAFunctor_add")["bound"]) == ("memory", "launch")


def test_the_details_page_agrees_with_the_raw_one():
    raw, details = (stg.kernels(H100 / f"known-{page}.csv.gz").kernels for page in ("raw", "details"))
    for key in ("time_us", "bytes", "share_of_peak"):
        assert [row[key] for row in details] == pytest.approx([row[key] for row in raw], rel=0.01)


@pytest.mark.parametrize(
    "cells",
    [
        ("nsecond", "1234500", "byte", "2500000000"),
        ("ns", "1,234,500", "Kbyte", "2,500,000"),
        ("ns", "1.234.500", "Gbyte", "2,5"),
        ("usecond", "1,234.50", "Gbyte", "2.50"),
        ("us", "1.234,50", "Gbyte", "2,50"),
        ("msecond", "1,2345", "Mbyte", "2.500"),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_units_and_separators(tmp_path, cells, encoding):
    (tmp_path / "log.csv").write_text(DETAILS.format(*cells), encoding, newline="\r\n")
    (row,) = stg.kernels(tmp_path / "log.csv").kernels
    assert (row["time_us"], row["bytes"], row["flops"]) == (pytest.approx(1234.5), 2_500_000_000, None)


def test_joined_exports_keep_their_units_and_a_launch_with_no_time_erases_none(tmp_path):
    exports = [
        f'"ID","Kernel Name","gpu__time_duration.sum"\n"","","{unit}"\n"0","k","{value}"\n' for unit, value in JOINED
    ]
    (tmp_path / "log.csv").write_text(
        "".join(exports) + '"ID","Kernel Name","gpu__time_duration.sum","Grid"\n"0","k","n/a","1"'
    )
    (row,) = stg.kernels(tmp_path / "log.csv").kernels
    assert (row["calls"], row["time_us"]) == (4, pytest.approx(175.808))


def test_an_export_that_went_through_pandas(tmp_path):
    (tmp_path / "log.csv").write_text(", kernel name, id, GPU__time_duration.sum\n0,,,ms\n1, k, 0.0, 2.5\n")
    assert named(stg.kernels(tmp_path / "log.csv"), "k")["time_us"] == 2500


def test_scalar_counters_alone_say_nothing_of_a_tensor_core_product(tmp_path):
    rows = list(csv.reader(gzip.decompress((H100 / "known-raw.csv.gz").read_bytes()).decode().splitlines()))
    kept = [n for n, name in enumerate(rows[0]) if "tensor" not in name]
    with (tmp_path / "scalar.csv").open("w") as file:
        csv.writer(file).writerows([row[n] for n in kept] for row in rows)
    result = stg.kernels(tmp_path / "scalar.csv")
    assert named(result, "qqtst")["flops"] is None and "no tensor-core counters" in result.warnings[1]
    assert named(result, "f32f32")["flops"] == pytest.approx(2 * 4096**3, rel=0.005)


def test_a_real_failed_run_keeps_what_was_measured():
    result = stg.kernels(H100 / "failed.log.gz")
    assert "index_elementwise_kernel, launch 7: LaunchFailed" in result.failure
    assert sum(row["calls"] for row in result.kernels) == 7


@pytest.mark.parametrize("before", ["Capturing CUDA graphs (decode, FULL):  0%", "Loading weights"])
def test_graph_capture_is_suggested_as_a_cause_only_where_the_log_shows_it(tmp_path, before):
    failure = f'{before}\n==PROF== Profiling "rms_norm_kernel" - 41: 0%\n==ERROR== LaunchFailed\n'
    (tmp_path / "log").write_text(failure + DETAILS.format("us", "5", "byte", "8"))
    result = stg.kernels(tmp_path / "log")
    assert "rms_norm_kernel, launch 41" in result.failure and len(result.kernels) == 1
    assert ("likely cause" in result.failure) == ("--enforce-eager" in result.failure) == ("graph" in before)
    (tmp_path / "log").write_text(failure)
    with pytest.raises(stg.InputError, match="holds no measured kernel: the run failed at the kernel rms_norm"):
        stg.kernels(tmp_path / "log")


def test_a_row_that_was_cut_off_is_warned_of(tmp_path):
    (tmp_path / "whole").write_text(text := DETAILS.format("us", "5", "byte", "8"))
    (tmp_path / "cut").write_text(text + '"1","1","shift","gpu__time_duration.sum","us","12')
    whole, cut = stg.kernels(tmp_path / "whole"), stg.kernels(tmp_path / "cut")
    (warning,) = set(cut.warnings) - set(whole.warnings)
    assert cut.kernels == whole.kernels and "left out 1 line " in warning


def test_a_report_is_exported_by_ncu_or_the_command_is_named(tmp_path, monkeypatch):
    (report := tmp_path / "run.ncu-rep").write_bytes(b"NVR\0" + bytes(64))
    (tmp_path / "raw.csv").write_bytes(gzip.decompress((H100 / "known-raw.csv.gz").read_bytes()))
    path = os.environ["PATH"]
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(stg.InputError, match=r"ncu --import .*run\.ncu-rep --csv --page raw"):
        stg.kernels(report)
    (tmp_path / "ncu").write_text(f"#!/bin/sh\ncat {tmp_path}/raw.csv\n"), (tmp_path / "ncu").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{path}")
    assert stg.kernels(report).kernels == stg.kernels(tmp_path / "raw.csv").kernels


@needs_shared
def test_other_peoples_exports():
    folder = SHARED / "captures/ncu"
    results = {f"{path.parent.name}/{path.stem}": stg.kernels(path) for path in folder.glob("*/*.csv")}
    assert len(results) == 8 and all(result.kernels for result in results.values())
    for page in ("raw-base-units", "raw"):
        assert named(results[f"a10g-sgemm-cublas/{page}"], "basic")["time_us"] == pytest.approx(10_776.992)
    assert "gpu__time_duration.sum" in results["a10g-sgemm-cublas/details"].warnings[0]


def test_the_formats(tmp_path):
    flags = ["kernels", *TINY_FLAGS, "--gpus", 1, "--tp", 1]
    rows = json.loads(run_stg(*flags, "--json").stdout)["kernels"]
    assert run_stg(*flags, "-o", tmp_path / "out.csv").returncode == 0
    written = csv.DictReader((tmp_path / "out.csv").read_text().splitlines())
    assert [(row["name"], int(row["flops"])) for row in written] == [(row["name"], row["flops"]) for row in rows]
