"""Small captures of our own, in each format. Times are in microseconds."""

import itertools
import json
import sqlite3
from contextlib import closing

MAIN, SIDE = 7, 20


class Kineto:
    def __init__(self, rank=None, world_size=None, pid=100):
        self.events, self.pid, self.ids = [], pid, itertools.count(1)
        self.info = {} if rank is None else {"distributedInfo": {"rank": rank, "world_size": world_size}}

    def event(self, cat, name, start, duration, tid=1, pid=None, **args):
        pid = self.pid if pid is None else pid
        self.events.append({"ph": "X", "cat": cat, "name": name, "pid": pid, "tid": tid, "ts": start, "dur": duration})
        self.events[-1]["args"] = args

    def op(self, name, start, duration, shapes=(), cat="cpu_op", **args):
        self.event(cat, name, start, duration, **{"Input Dims": shapes, "Input type": ["float"] * len(shapes)}, **args)

    def call(self, name, start, duration=1):
        self.event("cuda_runtime", name, start, duration, correlation=(number := next(self.ids)))
        return number

    def kernel(self, name, start, duration, stream=MAIN, launch=None, correlation=None, cat="kernel", **args):
        """Launched at `launch`, or by the call `correlation`, or with no recorded launch."""
        number = correlation or (next(self.ids) if launch is None else self.call("cudaLaunchKernel", launch))
        self.event(cat, name, start, duration, stream, 0, device=0, stream=stream, correlation=number, **args)

    def collective(self, operation, floats, ranks, start, duration, stream=SIDE, launch=None, **args):
        metadata = {"Collective name": operation, "In msg nelems": floats, "dtype": "Float", "Group size": len(ranks)}
        metadata |= {"Process Group Ranks": str(list(ranks))}
        self.kernel("ncclDevKernel_Generic", start, duration, stream, launch, **metadata, **args)

    def wait(self, start, stream, source, recorded):
        record, number = self.call("cudaEventRecord", start), self.call("cudaStreamWaitEvent", start + 1)
        if recorded:
            waits = {"wait_on_stream": source, "wait_on_cuda_event_record_corr_id": record}
            self.event(
                "cuda_sync", "Stream Wait Event", start + 1, 1, stream, 0, stream=stream, correlation=number, **waits
            )

    def save(self, path):
        path.parent.mkdir(exist_ok=True)
        devices = {"deviceProperties": [{"id": 0, "name": "NVIDIA H100 80GB HBM3"}]}
        path.write_text(json.dumps(devices | self.info | {"traceEvents": self.events}, indent=1))
        return path


def save_ranks(folder, count, fill):
    for rank in range(count):
        fill(trace := Kineto(rank, count, pid=100 + rank), rank)
        trace.save(folder / f"trace{count - rank}.json")
    return folder


def host_trace(path, schema, ops, pid=100):
    """Each op is (name, the number of its parent or None, its tensors' shapes); the last tensor is its result."""
    nodes, storages = [], itertools.count(1)
    for number, (name, parent, shapes) in enumerate([("[pytorch|profiler|execution_trace|process]", 998, []), *ops]):
        node = {"id": number + 1, "name": name}
        sides = {}
        for side, own in (("input", shapes[:-1]), ("output", shapes[-1:])):
            values = [[0, next(storages), 0, 0, 4, "cuda:0"] for _ in own]
            sides[side] = {"values": values, "shapes": own, "types": ["Tensor(float)"] * len(own)}
        parent_id = 1 if parent is None else parent + 2
        if schema == "1.0.1":
            node |= {"parent": parent_id, "rf_id": number, "tid": 1}
            for side, columns in sides.items():
                node |= {
                    f"{side}s": columns["values"],
                    f"{side}_shapes": columns["shapes"],
                    f"{side}_types": columns["types"],
                }
        else:
            attrs = [{"name": key, "type": "uint64", "value": value} for key, value in (("rf_id", number), ("tid", 1))]
            node |= {"ctrl_deps": parent_id, "attrs": attrs, "inputs": sides["input"], "outputs": sides["output"]}
        nodes.append(node)
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps({"schema": schema, "pid": pid, "nodes": nodes[::-1]}))
    return path


def nsys_export(path):
    """Two processes that share correlation ids. Each runs `first`, and `second` on another stream after a wait."""
    with closing(sqlite3.connect(path)) as database, database:
        database.executescript("""
            CREATE TABLE StringIds (id, value);
            INSERT INTO StringIds VALUES (1, 'first'), (2, 'second'), (3, 'cudaLaunchKernel_v7000'),
                (4, 'cudaEventRecord_v3020'), (5, 'cudaStreamWaitEvent_v3020');
            CREATE TABLE CUPTI_ACTIVITY_KIND_KERNEL (start, end, deviceId, streamId, correlationId, globalPid,
                shortName);
            CREATE TABLE CUPTI_ACTIVITY_KIND_RUNTIME (start, end, globalTid, correlationId, nameId);
            CREATE TABLE CUPTI_ACTIVITY_KIND_CUDA_EVENT (streamId, correlationId, globalPid, eventId);
            CREATE TABLE CUPTI_ACTIVITY_KIND_SYNCHRONIZATION (streamId, correlationId, globalPid, eventId,
                syncType);""")
        for device in range(2):
            pid, late = (50 + device) << 24, 400_000 * device
            for table, rows in {
                "KERNEL": [
                    (10_000, 110_000, device, 7, 1, pid, 1),
                    (500_000 + late, 600_000 + late, device, 9, 4, pid, 2),
                ],
                "RUNTIME": [
                    (0, 1, pid + 1, 1, 3),
                    (2, 3, pid + 1, 2, 4),
                    (4, 5, pid + 1, 3, 5),
                    (499_000 + late, 500_000 + late, pid + 1, 4, 3),
                ],
                "CUDA_EVENT": [(7, 2, pid, 1)],
                "SYNCHRONIZATION": [(9, 3, pid, 1, 2)],
            }.items():
                blanks = ", ".join("?" * len(rows[0]))
                database.executemany(f"INSERT INTO CUPTI_ACTIVITY_KIND_{table} VALUES ({blanks})", rows)
    return path
