"""Small bundles written by hand, with MLCommons' own classes."""

import json
from pathlib import Path

from chakra.schema.protobuf import et_def_pb2 as chakra
from chakra.src.third_party.utils.protolib import decodeMessage, encodeMessage

SYSTEM = {
    "scheduling-policy": "FIFO",
    "endpoint-delay": 10,
    "active-chunks-per-dimension": 1,
    "preferred-dataset-splits": 1,
    "collective-optimization": "localBWAware",
    "local-mem-bw": 1000,
    "all-reduce-implementation": ["ring"],
    "all-gather-implementation": ["ring"],
    "reduce-scatter-implementation": ["ring"],
    "all-to-all-implementation": ["direct1"],
}
REMOTE_MEMORY = {"memory-type": "PER_NPU_MEMORY_EXPANSION", "remote-mem-latency": 500, "remote-mem-bw": 50}

_FIELDS = {"is_cpu_op": "bool_val", "pg_name": "string_val", "tensor_size": "uint64_val", "involved_dim": "bool_list"}
_FIELDS |= dict.fromkeys(("comm_src", "comm_dst", "comm_tag"), "int32_val")


def node(kind, after=(), micros=0, **attrs):
    """An attribute that is None is left out."""
    message = chakra.Node(type=chakra.NodeType.Value(f"{kind}_NODE"), data_deps=after, duration_micros=micros)
    for name, value in ({"is_cpu_op": False} | attrs).items():
        if value is not None:
            message.attr.add(name=name, **{_FIELDS.get(name, "int64_val"): value})
    return message


def compute(micros=1, after=(), **attrs):
    return node("COMP", after, micros, **{"num_ops": 10**9, "tensor_size": 10**6} | attrs)


def collective(kind="ALL_REDUCE", size=4096, group="1", after=(), micros=0, **attrs):
    code = chakra.CollectiveCommType.Value(kind)
    return node("COMM_COLL", after, micros, comm_type=code, comm_size=size, pg_name=group, **attrs)


def send(to, size=4096, tag=0, after=(), micros=0, **attrs):
    return node("COMM_SEND", after, micros, comm_dst=to, comm_size=size, comm_tag=tag, **attrs)


def receive(source, size=4096, tag=0, after=(), micros=0, **attrs):
    return node("COMM_RECV", after, micros, comm_src=source, comm_size=size, comm_tag=tag, **attrs)


def write_trace(path, nodes):
    with open(path, "wb") as file:
        encodeMessage(file, chakra.GlobalMetadata(version="0.0.4"))
        for message in nodes:
            encodeMessage(file, message)


def read_trace(path):
    nodes = []
    with open(path, "rb") as file:
        decodeMessage(file, chakra.GlobalMetadata())
        while decodeMessage(file, message := chakra.Node()):
            nodes.append(message)
    return nodes


def write_bundle(folder, ranks, groups=None, system=None, memory=None, **network):
    """Nodes with no id are numbered in order. A system setting that is None is left out."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    for rank, nodes in enumerate(ranks):
        numbered = [chakra.Node.FromString(message.SerializeToString()) for message in nodes]
        for number, message in enumerate(numbered):
            message.id = message.id or number
            message.name = message.name or f"n{number}"
        write_trace(folder / f"workload.{rank}.et", numbered)
    counts = network.get("npus_count", [len(ranks)])
    usual = {"topology": ["Switch"], "npus_count": counts, "bandwidth": [100], "latency": [500]}
    network = {key: (values * len(counts))[: len(counts)] for key, values in usual.items()} | network
    (folder / "network.yml").write_text("".join(f"{key}: {json.dumps(values)}\n" for key, values in network.items()))
    settings = {key: value for key, value in (SYSTEM | (system or {})).items() if value is not None}
    (folder / "system.json").write_text(json.dumps(settings))
    (folder / "comm_groups.json").write_text(json.dumps({"1": list(range(len(ranks)))} if groups is None else groups))
    (folder / "remote_memory.json").write_text(json.dumps(memory or {"memory-type": "NO_MEMORY_EXPANSION"}))
    return folder
