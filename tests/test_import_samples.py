"""`stg import`, on public captures, against the counts and sums that were worked out from the files."""

import gzip
import json
from collections import Counter

import pytest
from support import SHARED, astra_sim_finishes, needs_astra_sim, needs_shared, read_all, read_json, read_nodes

import stg

pytestmark = needs_shared
CAPTURES = SHARED / "captures"
EXPECTED = read_json(CAPTURES, "expected.json") if SHARED.is_dir() else {}
KINDS = {"all_reduce": "ALL_REDUCE", "allreduce": "ALL_REDUCE", "broadcast": "BROADCAST", "all_to_all": "ALL_TO_ALL"}
KINDS |= dict.fromkeys(("all_gather", "_all_gather_base", "_allgather_base"), "ALL_GATHER")
KINDS |= {"_reduce_scatter_base": "REDUCE_SCATTER"}
# These calls were made, but their kernels fall outside the capture.
WITHOUT_KERNELS = {"pairs/megatron-tp8": {"ALL_REDUCE": 4}}


def samples(*kinds):
    names = [name for name, entry in EXPECTED.items() if isinstance(entry, dict) and entry.get("kind") in kinds]
    return sorted({name if "nsys" in name else name.rpartition("/")[0] for name in names})


def entries(sample, *kinds):
    return [entry for name, entry in EXPECTED.items() if f"{name}/".startswith(f"{sample}/") and entry["kind"] in kinds]


def bytes_by_kind(collectives):
    return {KINDS[name.rpartition(":")[2]]: figures["in_bytes"] for name, figures in collectives.items()}


def written_bytes(nodes):
    sizes = Counter()
    for node in (node for node in nodes if "pg_name" in node.attrs and "multimem" not in node.name):
        sizes[node.kind] += node["comm_size"]
    return sizes


@pytest.mark.parametrize("sample", samples("kineto", "nsys"))
def test_kernels_times_and_bytes_agree_and_the_replay_takes_the_captured_span(tmp_path, sample):
    if sample == "kineto/a100-cupti-counters":
        with pytest.raises(stg.InputError, match="no GPU work"):
            stg.import_captures(CAPTURES / sample, output=tmp_path)
        return
    result = stg.import_captures(CAPTURES / sample, output=tmp_path, replay_only=True)
    expected, ranks = entries(sample, "kineto", "nsys"), read_all(tmp_path)[: result.ranks]
    assert result.kernel_count == sum(entry["kernels"] for entry in expected)
    simulation = stg.simulate(tmp_path)
    assert simulation.ok
    if result.kernel_count:
        on_gpu = [node for nodes in ranks for node in nodes if not node["is_cpu_op"]]
        kernels = [node for node in on_gpu if node.attrs.get("op_class") not in ("memcpy", "memset")]
        assert len(kernels) == result.kernel_count
        total_us = sum(entry["kernel_time_us"] for entry in expected)
        assert sum(node.micros for node in kernels) == pytest.approx(total_us, rel=0.002, abs=2)
        assert simulation.time_ns == pytest.approx(result.span_ns, rel=0.05, abs=1000)
    for entry, nodes in zip(expected if "nsys" not in sample else (), ranks, strict=False):
        sizes = Counter(bytes_by_kind(entry["collectives_on_kernels"] or entry["collectives_from_shapes"]))
        sizes.subtract(WITHOUT_KERNELS.get(sample, {}))
        assert +written_bytes(nodes) == +sizes


@pytest.mark.parametrize("sample", [name for name in samples("host") if name.startswith("host/")])
def test_a_host_trace_alone_has_its_collectives(tmp_path, sample):
    result = stg.import_captures(CAPTURES / sample, output=tmp_path)
    assert stg.simulate(tmp_path).ok
    expected = bytes_by_kind(entries(sample, "host")[0]["collectives"])
    if sample == "host/schema-1.1.1-resnet":  # a world of one
        assert "21 collectives are in a group of one" in result.notes[-1]
        expected = {}
    assert written_bytes(read_nodes(tmp_path, 0)) == expected


@needs_astra_sim
@pytest.mark.parametrize("sample", ["megatron-tp8", "dlrm-8rank"])
def test_whole_runs_validate_clean_and_finish(tmp_path, sample):
    result = stg.import_captures(CAPTURES / "pairs" / sample, output=tmp_path)
    assert result.linked_share > 0.99 and not result.replay_only and not stg.validate(tmp_path).findings
    assert len(astra_sim_finishes(tmp_path)) == 8


def with_slower_links(folder, factor):
    network = (folder / "network.yml").read_text()
    (bandwidth,) = json.loads(network.partition("bandwidth: ")[2].splitlines()[0])
    (folder / "network.yml").write_text(network.replace(str(bandwidth), str(bandwidth / factor)))
    return stg.simulate(folder)


def test_megatrons_hosts_hide_slower_links_until_its_idle_time_is_used_up(tmp_path):
    result = stg.import_captures(CAPTURES / "pairs/megatron-tp8", output=tmp_path)
    assert "--without-host" in result.warnings[0]
    full, half, twentieth = (with_slower_links(tmp_path, factor) for factor in (1, 2, 10))
    transfer_ns = full.ranks[0].exposed_comm_ns - full.ranks[0].waiting_ns
    assert transfer_ns < max(rank.idle_ns for rank in full.ranks) and half.time_ns == pytest.approx(full.time_ns, 0.01)
    assert twentieth.time_ns > 15 * transfer_ns + full.ranks[0].compute_ns > full.time_ns


def test_without_its_hosts_megatron_follows_the_bandwidth_and_the_kernel_times(tmp_path):
    faster = tmp_path / "faster"
    faster.mkdir()
    for path in (CAPTURES / "pairs/megatron-tp8").glob("device.*"):
        trace = json.loads(gzip.decompress(path.read_bytes()))
        for event in trace["traceEvents"]:
            if event.get("cat") == "kernel" and "nccl" not in event["name"]:
                event["dur"] /= 2
        (faster / path.stem).write_text(json.dumps(trace))
    for name, source in (("full", CAPTURES / "pairs/megatron-tp8"), ("fast", faster)):
        stg.import_captures(source, output=tmp_path / name, without_host=True)
    full, half = (with_slower_links(tmp_path / "full", factor) for factor in (1, 2))
    rank = full.ranks[0]
    # Ring all-reduces of 5.4 GB in all, over 8 ranks, which nothing hides.
    bandwidth = 2 * json.loads((tmp_path / "full/network.yml").read_text().partition("bandwidth: ")[2].split()[0])[0]
    assert half.time_ns - full.time_ns == pytest.approx(2 * 7 / 8 * 5_435_916_288 / bandwidth / 2**30 * 1e9, rel=0.01)
    assert full.time_ns - stg.simulate(tmp_path / "fast").time_ns == pytest.approx(rank.compute_ns / 2, rel=0.05)


def test_ddp_keeps_its_overlap_when_widened(tmp_path):
    stg.import_captures(CAPTURES / "kineto/a100-ddp-nccl-meta", output=tmp_path, gpus=2, replay_only=True)
    (rank, _) = stg.simulate(tmp_path).ranks
    # TraceLens finds 39.53 ms of its 46.88 ms exposed, with copies not counted as cover.
    assert rank.exposed_comm_ns == pytest.approx(39.53e6, rel=0.05)
