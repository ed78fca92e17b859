"""`stg import`, on small captures of our own."""

import gzip
import json

import pytest
from capture_files import MAIN, SIDE, Kineto, host_trace, nsys_export, save_ranks
from support import (
    ASTRA_SIM,
    RECORDINGS,
    ancestors,
    astra_sim_finishes,
    read_all,
    read_json,
    read_nodes,
    run_stg,
    traffic,
)

import stg


@pytest.fixture
def imported(tmp_path):
    def run(*paths, **options):
        """It must validate clean, and finish in the real simulator if that is there."""
        result = stg.import_captures(*paths, output=tmp_path / "bundle", **options)
        simulation = stg.simulate(result.output)
        assert [finding for finding in simulation.findings if finding.severity != "note"] == []
        assert not ASTRA_SIM or max(astra_sim_finishes(result.output)) == pytest.approx(simulation.time_ns, abs=100)
        return result

    return run


def time_us(result):
    return stg.simulate(result.output).time_ns / 1000


def waits_for(nodes, later, earlier):
    (one,), (other,) = ([node for node in nodes if name in (node.name, node.kind)] for name in (later, earlier))
    return bool(ancestors(nodes)[one.id] >> other.id & 1)


@pytest.mark.parametrize("evidence", ["records", "calls", "launches", "times"])
def test_a_slower_all_reduce_delays_what_waits_for_it(tmp_path, imported, evidence):
    def capture(floats):
        def fill(trace, rank):
            launches = iter([None] * 4 if evidence == "times" else (0, 2, 8, 14))
            trace.kernel("A", 10, 100, launch=next(launches))
            trace.kernel("B", 110, 100, launch=next(launches))
            trace.collective("allreduce", floats, [0, 1], 211, 300, launch=next(launches))
            trace.kernel("C", 512, 100, launch=next(launches))
            for start, streams in ((4, (SIDE, MAIN)), (10, (MAIN, SIDE))) if evidence in ("records", "calls") else ():
                trace.wait(start, *streams, recorded=evidence == "records")

        return imported(save_ranks(tmp_path / "in", 2, fill), topology="dgx-a100")

    quick_us, result = time_us(capture(1000)), capture(10**8)
    nodes = read_nodes(result.output, 1)
    assert all(waits_for(nodes, *pair) for pair in (("B", "A"), ("ALL_REDUCE", "B"), ("C", "ALL_REDUCE")))
    # On two ranks, each sends its buffer once. The wire carries 300 GB/s, and NCCL gets over half of that.
    assert 300 < quick_us < 350 and 4e8 / 300e3 < time_us(result) - quick_us < 4e8 / 150e3
    assert ("4 recorded, 0 inferred" if evidence == "records" else "0 recorded, 4 inferred") in result.notes[1]


def test_kernels_that_ran_beside_a_collective_do_not_wait_for_it(tmp_path, imported):
    def fill(trace, rank):
        trace.kernel("gradient", 10, 100, launch=0)
        trace.collective("allreduce", 10**6, [0, 1], 111, 50, launch=20)
        trace.kernel("beside", 110, 100, launch=30)
        trace.kernel("later", 400, 100, launch=390)
        trace.wait(600, MAIN, SIDE, recorded=False)
        trace.kernel("update", 620, 100, launch=610)

    nodes = read_nodes(imported(save_ranks(tmp_path / "in", 2, fill)).output, 0)
    assert [waits_for(nodes, name, "ALL_REDUCE") for name in ("beside", "later", "update")] == [False, False, True]


@pytest.mark.parametrize("name", ["cudaStreamSynchronize", "hipDeviceSynchronize", "cudaEventSynchronize"])
def test_the_time_in_a_sync_is_the_gpus(tmp_path, imported, name):
    trace = Kineto()
    trace.op("outer", 0, 1200), trace.op("inner", 5, 1100)
    trace.kernel("long", 10, 1000, launch=8)
    trace.call(name, 20, 995)
    trace.kernel("next", 1115, 10, launch=1114)
    result = imported(trace.save(tmp_path / "in.json"))
    nodes = read_nodes(result.output, 0)
    assert time_us(result) == pytest.approx(1115, abs=0.1) and sum(n.micros for n in nodes if n["is_cpu_op"]) == 115
    assert waits_for(nodes, name, "long") and waits_for(nodes, "next", name)


def test_a_launch_into_a_full_queue_is_not_the_hosts_time(tmp_path, imported):
    trace = Kineto()
    for n in range(2000):
        blocked = ("cudaLaunchKernel", (n - 1000) * 100 + 12, 99)
        trace.kernel(
            "k", 10 + n * 100, 100, correlation=trace.call(*blocked) if n > 1010 else trace.call(blocked[0], n)
        )
    nodes = read_nodes(imported(trace.save(tmp_path / "in.json")).output, 0)
    assert sum(node.micros for node in nodes if node["is_cpu_op"]) < 5000


def test_one_graph_launch_keeps_its_kernels_in_order_and_a_kernel_with_no_launch_is_kept(tmp_path, imported):
    trace = Kineto()
    launch = trace.call("cudaGraphLaunch", 0, 5)
    for n in (3, 0, 4, 1, 2):
        trace.kernel(f"k{n}", 10 + 12 * n, 10, stream=MAIN if n % 2 else SIDE, correlation=launch)
    trace.kernel("orphan", 500, 10)
    result = imported(trace.save(tmp_path / "in.json"))
    nodes = read_nodes(result.output, 0)
    assert all(waits_for(nodes, f"k{n + 1}", f"k{n}") for n in range(4))
    assert (result.kernel_count, result.launched_share, result.captured_ranks) == (6, 5 / 6, (0,))
    assert time_us(result) == pytest.approx(500, abs=0.1)


PRODUCT = [("aten::linear", None, [[8, 64], [32, 64], [8, 32]]), ("aten::t", 0, [[32, 64], [64, 32]])]
PRODUCT += [("aten::mm", 0, [[8, 64], [64, 32], [8, 32]]), ("aten::relu", None, [[8, 32], [8, 32]])]


def test_every_schema_gives_the_same_graph_whatever_the_roots_parent(tmp_path, imported):
    graphs, warned = [], []
    for schema in ("1.0.1", "1.0.3-chakra.0.0.4", "1.1.1-chakra.0.0.4", "1.10.0"):
        result = imported(host_trace(tmp_path / "host.json", schema, PRODUCT))
        graphs.append(read_nodes(result.output, 0))
        warned.append(any("newer" in warning for warning in result.warnings))
    assert warned == [False, False, False, True] and graphs[1:] == graphs[:-1]
    product, relu = graphs[0]
    assert (product.name, product["num_ops"], product["op_class"], relu.deps) == (
        "aten::mm",
        2 * 8 * 64 * 32,
        "gemm",
        [0],
    )
    assert relu["tensor_size"] == 2 * 8 * 32 * 4


@pytest.mark.parametrize("nested", [False, True])
def test_a_chain_of_5000_ops(tmp_path, imported, nested):
    ops = [("aten::add", n - 1 if nested and n else None, [[4], [4]]) for n in range(5000)]
    assert imported(host_trace(tmp_path / "host.json", "1.0.1", ops)).kernel_count == (1 if nested else 5000)


@pytest.mark.parametrize(
    ("ids", "way"),
    [
        (lambda n: {"Record function id": n}, "record function id"),
        (lambda n: {"External id": n + 2}, "external id"),
        (lambda n: {"External id": n * n}, "their order"),
    ],
)
def test_the_host_trace_gives_the_kernels_their_flops(tmp_path, imported, ids, way):
    trace = Kineto()
    for number, (start, duration) in enumerate([(0, 30), (1, 2), (10, 15), (40, 10)]):
        trace.op(PRODUCT[number][0], start, duration, **ids(number + 1))
    trace.kernel("sm90_xmma", 20, 5, launch=12), trace.kernel("clamp", 50, 5, launch=42)
    trace.save(tmp_path / "in/a"), host_trace(tmp_path / "in/b", "1.0.1", PRODUCT)
    result = imported(tmp_path / "in")
    assert result.linked_share == 1 and way in result.notes[0]
    assert read_nodes(result.output, 0)[0]["num_ops"] == 2 * 8 * 64 * 32
    host_trace(tmp_path / "in/b", "1.0.1", PRODUCT, pid=999)
    with pytest.raises(stg.InputError, match=r"pid 999.*another run"):
        imported(tmp_path / "in")


def test_a_kernels_name_does_not_give_its_collective(tmp_path, imported):
    def fill(trace, rank):
        for start, name in ((0, "nccl:recv 1<-0" if rank else "nccl:send 0->1"), (100, "nccl:all_to_all")):
            trace.op(name, start, 10, [[256]], cat="user_annotation")
            trace.kernel("ncclKernel_SendRecv_RING_SIMPLE_Sum_int8_t", start + 10, 50, SIDE, launch=start + 2)

    sender, receiver = read_all(imported(save_ranks(tmp_path / "in", 2, fill)).output)
    for nodes, kind in ((sender, "SEND"), (receiver, "RECV")):
        talks = [node for node in nodes if node.kind != "COMP"]
        assert [(node.kind, node["comm_size"]) for node in talks] == [(kind, 1024), ("ALL_TO_ALL", 1024)]
        assert (talks[0]["comm_src"], talks[0]["comm_dst"]) == (0, 1)


def test_messages_batched_into_one_kernel_are_each_kept(tmp_path, imported):
    def fill(trace, rank):
        for start, (name, step) in enumerate((("recv", -1), ("send", 1))):
            trace.op("c10d::recv_" if name == "recv" else "c10d::send", 10 * start, 8)
            trace.op(f"nccl:{name} {rank}->{(rank + step) % 3}", 10 * start + 1, 5, [[64]])
        trace.op("nccl:coalesced", 30, 10)
        trace.kernel("ncclDevKernel_SendRecv", 40, 50, SIDE, launch=32)

    talks = [n for n in read_nodes(imported(save_ranks(tmp_path / "in", 3, fill)).output, 1) if n.kind != "COMP"]
    assert [(n.kind, n["comm_src"], n["comm_dst"]) for n in talks] == [("SEND", 1, 2), ("RECV", 0, 1)]


def test_broadcasts_and_reduces_keep_their_duration(tmp_path, imported):
    def fill(trace, rank):
        for n, operation in enumerate(("broadcast", "allreduce", "reduce")):
            trace.collective(operation, 100, range(16), 100 * n, 70, launch=n)

    result = imported(save_ranks(tmp_path / "in", 16, fill))
    nodes = read_nodes(result.output, 3)
    assert [(n.kind, n.micros) for n in nodes if n.kind == "BROADCAST"] == [("BROADCAST", 70)] * 2
    tiers = [n for n in nodes if n.kind not in ("BROADCAST", "COMP")]
    assert [n.kind for n in tiers] == ["REDUCE_SCATTER", "ALL_REDUCE", "ALL_GATHER"]
    assert sum(n.micros for n in tiers) == pytest.approx(70, abs=1) and any("cannot time" in n for n in result.notes)


def two_by_two(trace, rank):
    pair, across = [rank // 2 * 2, rank // 2 * 2 + 1], [rank % 2, rank % 2 + 2]
    # Ranks 0 and 3 start with one group and the others with the other, which one slot cannot run in that order.
    first = rank in (0, 3)
    trace.collective("allreduce", 10, pair, 10 if first else 20, 100, launch=0 if first else 5)
    trace.op("nccl:all_reduce", 5 * first, 4, [[2**20]])
    trace.op("Optimizer.step#SGD.step", 200, 1)
    trace.collective("allreduce", 2**20, across, 20 if first else 10, 100, stream=30, launch=5 * first + 1)


def test_groups_are_numbered_alike_and_ordered_so_that_one_slot_runs_them(tmp_path, imported):
    result = imported(save_ranks(tmp_path / "in", 4, two_by_two))
    groups = read_json(result.output, "comm_groups.json")
    assert sorted(groups.values()) == [[0, 1], [0, 2], [1, 3], [2, 3]]
    for rank, nodes in enumerate(read_all(result.output)):
        used = {node["comm_size"]: groups[node["pg_name"]] for node in nodes if node.kind == "ALL_REDUCE"}
        assert used == {40: [rank // 2 * 2, rank // 2 * 2 + 1], 2**22: [rank % 2, rank % 2 + 2]}


def test_replicas_widen_only_the_groups_that_reduce_gradients(tmp_path, imported):
    folder = save_ranks(tmp_path / "in", 4, two_by_two)
    groups = read_json(imported(folder, gpus=8).output, "comm_groups.json")
    assert sorted(groups.values()) == [[0, 1], [0, 2, 4, 6], [1, 3, 5, 7], [2, 3], [4, 5], [6, 7]]
    assert len(read_json(imported(folder, gpus=8, independent=True).output, "comm_groups.json")) == 8
    with pytest.raises(stg.InputError, match="Use 4 or 8"):
        imported(folder, gpus=6)


def test_one_rank_of_fsdp_replays_alone_and_its_shards_shrink_when_widened(tmp_path, imported):
    trace = Kineto(1, 2)
    trace.collective("_allgather_base", 2**19, [0, 1], 10, 100, launch=0)
    trace.op("FSDP::post_backward_reduce", 200, 20), trace.op("nccl:_reduce_scatter_base", 201, 10)
    trace.collective("_reduce_scatter_base", 2**20, [0, 1], 210, 100, launch=202)
    alone = imported(path := trace.save(tmp_path / "in.json"))
    assert alone.replay_only and time_us(alone) == pytest.approx(300, abs=0.1) and "rank 0 of" in alone.warnings[0]
    wide = imported(path, gpus=8)
    assert not wide.replay_only and traffic(read_nodes(wide.output, 7)) == {
        ("ALL_GATHER", 2**19): 1,
        ("REDUCE_SCATTER", 2**22): 1,
    }


def test_a_capture_with_no_gradient_reduction_is_not_widened(tmp_path, imported):
    trace = Kineto()
    trace.kernel("k", 0, 10)
    with pytest.raises(stg.InputError, match="--independent"):
        imported(trace.save(tmp_path / "in.json"), gpus=4)
    assert imported(tmp_path / "in.json", gpus=4, independent=True).kernel_count == 4


def test_a_flat_tensor_is_no_gradient_in_a_capture_with_no_backward_pass(tmp_path, imported):
    def fill(trace, rank):
        trace.op("nccl:all_reduce", 0, 4, [[2**20]])
        trace.collective("allreduce", 2**20, [0, 1], 10, 100, launch=1)

    with pytest.raises(stg.InputError, match="of activations"):
        imported(save_ranks(tmp_path / "in", 2, fill), gpus=4)


def test_a_slow_host_is_named_and_can_be_left_out(tmp_path, imported):
    trace = Kineto()
    for n in range(10):
        trace.kernel("k", 1000 * n + 2, 10, launch=1000 * n)
    result = imported(trace.save(tmp_path / "in.json"))
    assert time_us(result) == pytest.approx(9010, abs=2) and "--without-host" in result.warnings[0]
    assert time_us(imported(tmp_path / "in.json", without_host=True)) == pytest.approx(100, abs=1)


def test_a_window_that_cuts_through_collectives_is_trimmed(tmp_path, imported):
    def fill(trace, rank):
        for n in range(rank, 4 + rank):
            trace.kernel(f"k{n}", 100 * n, 20)
            trace.collective("allreduce", 10, [0, 1], 100 * n + 21, 78)

    result = imported(save_ranks(tmp_path / "in", 2, fill))
    assert "2 communication calls" in result.warnings[0] and result.kernel_count == 2 * (4 + 3)
    first, second = read_all(result.output)
    assert traffic(first) == traffic(second) == {("ALL_REDUCE", 40): 3}
    # The first call of rank 0 goes, and the last of rank 1.
    assert [node.name for node in first if not node["is_cpu_op"]][:2] == ["k0", "k1"]


@pytest.mark.parametrize("ranks", [2, 16])
def test_an_uneven_all_to_all_becomes_messages(tmp_path, imported, ranks):
    def fill(trace, rank):
        splits = [(rank + 1) * 100 + peer for peer in range(ranks)]
        trace.collective("all_to_allv", sum(splits), range(ranks), 0, 50, **{"In split size": str(splits)})

    nodes = read_nodes(imported(save_ranks(tmp_path / "in", ranks, fill)).output, 1)
    own = {(n["comm_src"], n["comm_dst"]): n["comm_size"] for n in nodes if n.kind != "COMP" and n["comm_tag"] == 0}
    assert (own[1, 0], own[0, 1]) == (4 * 200, 4 * 101)


def test_ranks_that_disagree_are_only_replayed(tmp_path, imported):
    folder = save_ranks(tmp_path / "in", 2, lambda trace, rank: trace.collective("allreduce", 5 + rank, [0, 1], 0, 50))
    result = imported(folder)
    assert result.replay_only and "rank 0 has all_reduce of 20 bytes" in result.warnings[0]


def test_a_step_has_the_kernels_that_it_launched(tmp_path, imported):
    trace = Kineto()
    for step in (4, 5):
        trace.op(f"ProfilerStep#{step}", 100 * step, 99, cat="user_annotation")
        trace.kernel(f"of{step}", 100 * step + 120, 10, launch=100 * step + 5)
    nodes = read_nodes(imported(trace.save(tmp_path / "in.json"), step=5).output, 0)
    assert [node.name for node in nodes] == ["of5"]
    both = imported(tmp_path / "in.json")
    assert "the bundle holds 2 steps; --step N picks one" in both.notes
    assert "this is the time of 2 captured steps" in [one.message for one in stg.simulate(both.output).findings]
    assert "--topology is left out" in stg.report(both.output, topology="dgx-h100").warnings[0]
    with pytest.raises(stg.InputError, match="its steps are 4 and 5"):
        imported(tmp_path / "in.json", step=1)


def test_nsight_systems_joins_on_the_process_too(tmp_path, imported):
    result = imported(nsys_export(tmp_path / "report.sqlite"))
    assert [rank.finish_ns // 1000 for rank in stg.simulate(result.output).ranks] == [590, 990]
    assert all(waits_for(nodes, "second", "first") for nodes in read_all(result.output))


def test_a_report_is_exported_by_nsys_or_the_command_is_named(tmp_path, imported, monkeypatch):
    (report := tmp_path / "my run.nsys-rep").write_bytes(b"NVIDIA Tegra Profiler Report 2024")
    with monkeypatch.context() as patched, pytest.raises(stg.InputError, match=r"nsys export --type sqlite --output '"):
        patched.setenv("PATH", str(tmp_path))
        imported(report)
    (tmp_path / "nsys").write_text(f'#!/bin/sh\ncp {nsys_export(tmp_path / "made.db")} "$5"\n')
    (tmp_path / "nsys").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    assert imported(report).kernel_count == 4


def plain_text():
    trace = Kineto()
    trace.kernel("café, ]", 1_712_867_402_348_628, 10), trace.kernel("b", 1_712_867_402_348_700, 10)
    return json.dumps({"traceEvents": trace.events}, indent=1, ensure_ascii=False)


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: gzip.compress(text.encode()),
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("}\n ]", "},\n ]").encode(),
        lambda text: json.dumps(json.loads(text)["traceEvents"]).encode(),
        lambda text: text.replace('"device": 0', '"device": 0, "rate": inf, "file": "C:\\work"').encode(),
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, imported, saved):
    (tmp_path / "in").write_text(plain_text())
    clean = read_all(imported(tmp_path / "in").output)
    (tmp_path / "in").write_bytes(saved(plain_text()))
    assert read_all(imported(tmp_path / "in").output) == clean


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (plain_text().encode()[:-150], r"cut off at line \d+.*Record it again"),
        (gzip.compress(plain_text().encode())[:-20], "cut off or damaged"),
        (b'{"traceEvents": []}', "holds no work"),
        (b'{"traceEvents": [{"ph": "X", "cat": "kernel", "ts": "soon"}]}', "not as Kineto writes it"),
        (b"SQLite format 3\0" + bytes(200), "cut off or damaged"),
        (b"hello", "is no Kineto trace"),
        (b"", "is empty"),
    ],
)
def test_a_faulty_file_is_refused_and_nothing_is_written(tmp_path, content, message):
    (tmp_path / "in").write_bytes(content)
    with pytest.raises(stg.InputError, match=message):
        stg.import_captures(tmp_path / "in", output=tmp_path / "bundle")
    assert [path.name for path in tmp_path.iterdir()] == ["in"]


def test_the_command(tmp_path):
    run = run_stg("import", save_ranks(tmp_path / "in", 4, two_by_two), "-o", tmp_path / "bundle", "--json")
    document = json.loads(run.stdout)
    assert (document["output"], document["ranks"], document["kernel_count"]) == (str(tmp_path / "bundle"), 4, 8)


def test_real_waits_whose_records_name_no_source_stream(imported):
    """benchmarks/gpu_record.py on an H100 under CUDA 13: a product, one on a side stream, and a ReLU of that."""
    nodes = read_nodes(imported(RECORDINGS / "h100/streams.json.gz").output, 0)
    first, second = (node for node in nodes if node.attrs.get("op_class") == "gemm")
    relu, reach = next(node for node in nodes if "clamp" in node.name and not node["is_cpu_op"]), ancestors(nodes)
    assert reach[second.id] >> first.id & 1 and reach[relu.id] >> second.id & 1
    assert first["num_ops"] == second["num_ops"] == 2 * 8192**3


def test_a_real_cuda_graph_replays_in_its_time(imported):
    result = imported(RECORDINGS / "h100/decode-graph.json.gz")
    assert result.kernel_count == 451 and time_us(result) == pytest.approx(7151, abs=5)


@pytest.mark.parametrize("second", ["broadcast", "all_reduce"])
def test_gloo_calls_keep_their_order_when_its_threads_start_them_in_another(tmp_path, imported, second):
    def fill(trace, rank):
        trace.op("aten::relu", 0, 5, [[8]])
        for number, start in enumerate((40, 30) if rank else (30, 40)):
            name, shape = ("broadcast", second)[number], [(1000, 2)[number]]
            trace.op(f"c10d::{name}_", 10 + 10 * number, 5, [[shape]], **{"Record function id": 1 + 2 * number})
            trace.op(
                f"gloo:{name}", start, 60 - start, [shape], tid=2 + number, **{"Record function id": 2 + 2 * number}
            )
        trace.op("aten::relu", 70, 5, [[8]])

    folder = save_ranks(tmp_path / "in", 2, fill)
    output = imported(folder).output
    for rank in range(2):
        calls = [node for node in read_nodes(output, rank) if node.kind != "COMP"]
        assert [node["comm_size"] for node in calls] == [4000, 8]
    assert not any("where rank" in text for text in stg.report(folder).warnings)
    assert imported(folder, gpus=4, independent=True).ranks == 4
