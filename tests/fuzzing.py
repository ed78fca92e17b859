"""Seeded damage to a good file of each kind that stg reads. Whatever comes of it must be a result or an InputError.

`python tests/fuzzing.py CASES [FIRST_SEED] [KIND...]` runs more than the tests do, and prints each distinct crash.
"""

import gzip
import json
import random
import shutil
import signal
import sqlite3
import sys
import tempfile
import traceback
from contextlib import closing, suppress
from functools import cache
from pathlib import Path

import yaml
from capture_files import SIDE, Kineto, host_trace, nsys_export
from support import RECORDINGS, ROOT, tiny
from test_calibrate import nccl_log

import stg

ODD_VALUES = [
    *(None, True, 0, -1, 1, 3, 0.5, 1e-320, 1e308, 2**31, 2**63, 10**30, [], {}, [[]], [None], [1, "a"], {"a": {}}),
    *("", " ", "a", "0", "-1", "nan", "inf", "1e99", "²", "\ud800", "\0", "a.b", "B S", "x -> ", "f(", "9**9**9"),
    *("hidden / 0", "max()", "[0, 1]", "[9999999999]", "x if", "%s {0}", "../..", "a" * 5000),
]
ODD_BYTES = [b"", b"\0", b"\xff", b"\n", b'"', b",", b"-", b"0", b"9" * 30, b"nan", b"[", b"}", b": ", b"\t", b"1e999"]
SMALL = tiny(gpus=2, tp=2)


def places(value):
    for key, item in value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ():
        yield value, key
        yield from places(item)


def with_odd_values(document, rng):
    for _ in range(rng.randint(1, 2)):
        everywhere = list(places(document))
        (parent, key), (other, other_key) = rng.choice(everywhere), rng.choice(everywhere)
        if rng.random() < 0.15 and len(everywhere) > 3:
            del parent[key]
        else:
            parent[key] = json.loads(json.dumps(other[other_key] if rng.random() < 0.3 else rng.choice(ODD_VALUES)))
    return document


def with_odd_bytes(content, rng):
    for _ in range(rng.randint(1, 3)):
        at, source = rng.randrange(len(content) + 1), rng.randrange(len(content) + 1)
        patch = rng.choice([rng.choice(ODD_BYTES), rng.randbytes(1), content[source : source + rng.randrange(30)]])
        content = content[:at] + patch + content[at + rng.choice([0, 1, len(patch), 20]) :]
    return content


def damage(path, rng):
    if path.suffix == ".sqlite" and rng.random() < 0.8:
        with closing(sqlite3.connect(path)) as database, database:
            table = rng.choice([name for (name,) in database.execute("SELECT name FROM sqlite_master")])
            column = rng.choice([row[1] for row in database.execute(f"PRAGMA table_info({table})")])
            value = rng.choice([None, -1, 0, 0.5, 2**63 - 1, -(2**63), "a", b"\xff"])
            database.execute(f'UPDATE {table} SET "{column}" = ? WHERE rowid = 1', [value])
    elif path.suffix in (".json", ".yaml", ".yml") and rng.random() < 0.8:
        parse, write = (json.loads, json.dumps) if path.suffix == ".json" else (yaml.safe_load, _yaml)
        path.write_text(write(with_odd_values(parse(path.read_text()), rng)))
    else:
        path.write_bytes(with_odd_bytes(path.read_bytes(), rng))


def _yaml(document):
    return yaml.safe_dump(document, sort_keys=False)


def kineto(path):
    trace = Kineto(0, 2)
    trace.op("ProfilerStep#1", 0, 100, cat="user_annotation")
    trace.op("aten::mm", 0, 5, [[8, 4], [4, 2]], **{"Concrete Inputs": ["", ""]})
    trace.kernel("gemm", 10, 20, launch=1)
    trace.wait(6, SIDE, 7, recorded=True)
    trace.op("nccl:all_reduce", 8, 4, [[64]])
    trace.collective("allreduce", 64, [0, 1], 31, 10, launch=9, **{"In split size": "[]", "Seq": 1})
    trace.kernel("Memcpy DtoH", 50, 5, launch=14, cat="gpu_memcpy", bytes=64)
    trace.save(path)


def copy_of(name):
    return lambda path: shutil.copy(ROOT / name, path)


def text(content):
    return lambda path: path.write_text(content)


def ncu(page):
    lines = gzip.decompress((RECORDINGS / f"h100/known-{page}.csv.gz").read_bytes()).splitlines()
    wanted = ("ID", "Name", "Size", "time_duration", "dram__bytes", "pred_on.sum", "smsp__cycles_elapsed.avg")
    if page == "raw":
        rows = [line.decode()[1:-1].split('","') for line in lines[:4]]
        columns = [n for n, name in enumerate(rows[0]) if any(word in name for word in wanted)]
        return text("\n".join(",".join(f'"{row[n]}"' for n in columns) for row in rows))
    return lambda path: path.write_bytes(b"\n".join(lines[:8]))


def imported(path):
    stg.report(path, html=path.parent / "page.html"), stg.collective(path)
    stg.simulate(stg.import_captures(path, output=path.parent / "out").output)


def simulated(path):
    stg.validate(path.parent), stg.report(path.parent)


def bundle(path):
    stg.generate(**tiny(gpus=4, tp=2, pp=2, global_batch=2, set={"layers": 2}), output=path.parent)


def estimated(option):
    return lambda path: stg.generate(**SMALL | {option: path}, dry_run=True)


OPS = [("aten::linear", None, []), ("aten::mm", 0, [[8, 4], [4, 2], [8, 2]]), ("c10d::allreduce_", None, [[8], [8]])]
JOB = SMALL | {"gpus": 8, "pp": 2, "stage_layers": "2,2", "stragglers": {"1": 1.5}, "zero": 1, "rank_order": "tp-dp-pp"}
SERVED = {"model": "gpt2", "mode": "inference", "gpus": 4, "tp": 2, "batch": 2, "prompt_len": 8, "output_len": 2}
CONFIG = {"model_type": "qwen3_moe", "num_hidden_layers": 2, "mlp_only_layers": [0], "decoder_sparse_step": 1}
CONFIG |= {"rope_scaling": {"original_max_position_embeddings": 64}, "tie_word_embeddings": False, "num_experts": 8}
SWEEP = {"base": SMALL, "grid": {"zero": [0], "layers": [1]}, "exclude": [{"zero": 1}], "extra": [{"tp": 1}]}
# For each kind: the file's name, what writes a good one, and what reads it.
KINDS = {
    "spec": ("in.yaml", copy_of("examples/tiny-lm.yaml"), estimated("model")),
    "experts": ("in.yaml", copy_of("model_specs/families/deepseek.yaml"), estimated("model")),
    "config": ("config.json", text(json.dumps(CONFIG)), estimated("model")),
    "topology": ("in.yaml", copy_of("topologies/dgx-h100.yaml"), estimated("topology")),
    "framework": ("in.yaml", copy_of("frameworks/megatron.yaml"), estimated("framework")),
    "job": ("in.yaml", text(_yaml(JOB)), lambda path: stg.generate(path, dry_run=True)),
    "inference": ("in.yaml", text(_yaml(SERVED | {"prefill_gpus": 2})), lambda path: stg.generate(path, dry_run=True)),
    "sweep": ("in.yaml", text(_yaml(SWEEP)), lambda path: stg.sweep(path, output=path.parent / "out", workers=1)),
    "manifest": ("manifest.json", bundle, lambda path: (simulated(path), stg.estimate(path))),
    "chakra": ("workload.1.et", bundle, simulated),
    "groups": ("comm_groups.json", bundle, simulated),
    "system": ("system.json", bundle, simulated),
    "network": ("network.yml", bundle, simulated),
    "kineto": ("in.json", kineto, imported),
    "host": ("in.json", lambda path: host_trace(path, "1.1.1", OPS), imported),
    "nsys": ("in.sqlite", nsys_export, imported),
    "ncu-raw": ("in.csv", ncu("raw"), lambda path: stg.kernels(path, html=path.parent / "page.html")),
    "ncu-details": ("in.csv", ncu("details"), lambda path: stg.kernels(path, html=path.parent / "page.html")),
    "nccl": (
        "in.log",
        lambda path: nccl_log(path, lambda size: 9 + size / 1e5),
        lambda path: stg.calibrate(path, output=path.parent / "out.yaml"),
    ),
}


@cache
def good_folder(kind):
    name, write, read = KINDS[kind]
    folder = tempfile.TemporaryDirectory()
    write(Path(folder.name, "good", name) if write is bundle else _made(Path(folder.name, "good")) / name)
    read(shutil.copytree(Path(folder.name, "good"), Path(folder.name, "tried")) / name)
    return folder


def _made(folder):
    folder.mkdir()
    return folder


def run_case(kind, seed):
    name, _, read = KINDS[kind]
    with tempfile.TemporaryDirectory() as scratch:
        path = shutil.copytree(Path(good_folder(kind).name, "good"), Path(scratch, "in")) / name
        damage(path, random.Random(f"{kind} {seed}"))
        with suppress(stg.InputError):
            read(path)
            return "read"
        return "refused"


def main(cases, first="0", *kinds):
    def too_slow(*_):
        raise TimeoutError

    signal.signal(signal.SIGALRM, too_slow)
    seen = set()
    for kind in kinds or KINDS:
        for seed in range(int(first), int(first) + int(cases)):
            signal.alarm(20)
            try:
                run_case(kind, seed)
            except Exception as error:
                frames = [frame for frame in traceback.extract_tb(error.__traceback__) if "/stg/" in frame.filename]
                place = " < ".join(f"{Path(frame.filename).name}:{frame.lineno}" for frame in frames[:-3:-1])
                if (place, type(error)) not in seen:
                    seen.add((place, type(error)))
                    print(kind, seed, place, repr(error)[:150], flush=True)
    signal.alarm(0)
    return int(bool(seen))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
