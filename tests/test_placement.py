"""Where ranks sit, and how traffic that crosses tiers is written."""

from collections import Counter

import pytest
import yaml
from jobs import SPREAD
from support import PLAIN_LINKS, ancestors, read_all, read_json, read_nodes, tiny

import stg


def network(folder):
    return yaml.safe_load((folder / "network.yml").read_text())


def differing_dimensions(counts, ranks):
    differing, stride = 0, 1
    for count in counts:
        differing += len({rank // stride % count for rank in ranks}) > 1
        stride *= count
    return differing


@pytest.mark.parametrize(
    ("job", "counts"),
    [
        ({"gpus": 8, "tp": 2}, [8]),
        ({"gpus": 72, "tp": 2}, [72]),
        ({"gpus": 144, "tp": 2}, [72, 2]),
        ({"gpus": 128, "tp": 2}, [64, 2]),
        ({"gpus": 512, "tp": 2, "pp": 4}, [64, 8]),
        ({"gpus": 100, "dp": 100}, [50, 2]),
        ({"gpus": 144, "pp": 3}, [48, 3]),
        ({"gpus": 73, "dp": 73}, [73]),
        ({"gpus": 144, "tp": 2, "gpus_per_domain": 36}, [36, 4]),
        ({"gpus": 12, "pp": 3, "topology": "dgx-h100"}, [4, 3]),
        ({"gpus": 512, "tp": 2, "topology": "tpu-v4"}, [16, 16, 2]),
    ],
)
def test_each_domain_holds_the_most_that_cut_every_group_evenly(generate, job, counts):
    folder = generate(**tiny(**job))
    assert network(folder)["npus_count"] == counts
    assert len(list(folder.glob("workload.*.et"))) == job["gpus"]


def test_bandwidths_are_achieved_and_in_astra_sims_units(generate):
    slow = PLAIN_LINKS | {"topology.scale_out.bandwidth": "200 Gb/s", "topology.scale_out.oversubscription": 2}
    settings = network(generate(**tiny(gpus=16, dp=16, topology="dgx-h100", set=slow)))
    assert settings["topology"] == ["Switch", "Switch"]
    assert settings["bandwidth"] == pytest.approx([450e9 * 0.8 / 2**30, 25e9 * 0.92 / 2 / 2**30])
    assert settings["latency"] == [500, 2500]


def test_a_group_in_a_full_mesh_has_only_its_own_links(generate):
    link = 64e9 * 0.7 / 2**30
    assert network(generate(**tiny(gpus=8, dp=8, topology="mi300x")))["bandwidth"] == pytest.approx([7 * link])
    assert network(generate(**tiny(gpus=8, tp=2, topology="mi300x")))["bandwidth"] == pytest.approx([link, 3 * link])
    assert network(generate(**tiny(gpus=4, pp=4, topology="mi300x")))["bandwidth"] == pytest.approx([link])


@pytest.mark.parametrize("topology", [entry["name"] for entry in stg.presets()["topologies"]])
def test_every_topology_has_sources_and_takes_a_job(generate, topology):
    manifest = read_json(generate(**tiny(gpus=16, topology=topology)), "manifest.json")
    assert manifest["topology"]["sources"] and len(manifest["ranks"]) == 16


def test_an_all_reduce_goes_inside_across_and_inside(generate):
    job = tiny(gpus=32, dp=32, zero=0, topology="dgx-h100")
    (whole,) = (n for n in read_nodes(generate(**job, collectives="logical"), 10) if n.name.startswith("bucket"))
    folder = generate(**job)
    groups, size = read_json(folder, "comm_groups.json"), whole["comm_size"]
    steps = [node for node in read_nodes(folder, 10) if node.name.startswith("bucket")]
    assert [(node.kind, node["comm_size"], groups[node["pg_name"]]) for node in steps] == [
        ("REDUCE_SCATTER", size, list(range(8, 16))),
        ("ALL_REDUCE", size // 8, [2, 10, 18, 26]),
        ("ALL_GATHER", size // 8, list(range(8, 16))),
    ]


@pytest.mark.parametrize("name", [name for name in SPREAD if "logical" not in name])
def test_a_bundle_holds_nothing_that_astra_sim_hangs_on_or_misprices(generate, name):
    folder = generate(**SPREAD[name])
    counts, groups = network(folder)["npus_count"], read_json(folder, "comm_groups.json")
    assert min(counts) > 1
    assert len({tuple(members) for members in groups.values()}) == len(groups)
    assert all(differing_dimensions(counts, members) == 1 for members in groups.values())
    entered = {number: {rank: [] for rank in members} for number, members in groups.items()}
    ends = {"SEND": Counter(), "RECV": Counter()}
    for rank, nodes in enumerate(read_all(folder)):
        waits_for, previous = ancestors(nodes), None
        for node in nodes:
            if node.kind == "COMP":
                assert node["num_ops"] > 0 and node["tensor_size"] > 0 and node.micros > 0
            elif node.kind in ends:
                assert node["comm_src" if node.kind == "SEND" else "comm_dst"] == rank
                assert differing_dimensions(counts, [node["comm_src"], node["comm_dst"]]) == 1
                ends[node.kind][node["comm_src"], node["comm_dst"], node["comm_tag"], node["comm_size"]] += 1
            else:
                assert node["comm_size"] > 0
                assert previous is None or waits_for[node.id] >> previous & 1
                entered[node["pg_name"]][rank].append((node.kind, node["comm_size"]))
                previous = node.id
    assert ends["SEND"] == ends["RECV"]
    for by_member in entered.values():
        first, *others = by_member.values()
        assert first and all(other == first for other in others)


def test_a_relay_carries_the_whole_message_across_on_the_receivers_rail(generate):
    folder = generate(**tiny(gpus=4, pp=4, gpus_per_domain=2, global_batch=2, seq_len=1024))
    size = 2 * 1024 * 64 * 2
    forward = Counter()
    for nodes in read_all(folder):
        for node in nodes:
            if node.kind == "SEND" and "stage1.activation" in node.name:
                forward[node["comm_src"], node["comm_dst"]] += node["comm_size"]
    assert forward == {(1, 0): size, (0, 2): size}


def test_the_groups_that_cross_racks_are_named(tmp_path):
    bundle = stg.generate(**tiny(gpus=144, tp=2), output=tmp_path / "bundle")
    manifest, groups = read_json(bundle.output, "manifest.json"), read_json(bundle.output, "comm_groups.json")
    assert bundle.crosses_domains == ("data parallel", "all ranks")
    assert [entry["domain"] for entry in manifest["ranks"]] == [0] * 72 + [1] * 72
    for number, members in groups.items():
        assert manifest["groups"][number]["crosses_domains"] == (members[0] < 72 <= members[-1])


def test_idle_domains_bring_nearby_counts():
    assert "using 50 of 72 GPUs in each; over a quarter idles, which --gpus 72 or 108" in (
        stg.estimate(**tiny(gpus=100, tp=2)).placement
    )
    assert "idles" not in stg.estimate(**tiny(gpus=128, tp=2)).placement


def test_one_gpu_gets_an_idle_second_rank(tmp_path):
    bundle = stg.generate(**tiny(gpus=1), output=tmp_path / "bundle")
    assert "idle second rank" in bundle.warnings[0]
    assert network(bundle.output)["npus_count"] == [2]
    assert [node.name for node in read_nodes(bundle.output, 1)] == ["idle"]
    assert read_json(bundle.output, "manifest.json")["idle_ranks"] == [1]
