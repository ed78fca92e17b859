"""The files of a job's bundle: their sizes before anything is written, and the writing."""

import os
from collections.abc import Callable
from functools import cached_property
from pathlib import Path

from stg.astra import settings
from stg.astra.export import export
from stg.bundle.folder import check_target, staged
from stg.bundle.manifest import group_entries, manifest_file
from stg.synth.prediction import Prediction
from stg.trace.chakra_writer import encode_ranks, file_sizes

# Called with the rank files written so far, and their total.
Progress = Callable[[int, int], None]


class Contents:
    def __init__(self, prediction: Prediction) -> None:
        setup = prediction.setup
        job, topology = setup.request.job, setup.request.topology
        roofline_dtype = job.dtype if job.compute == "roofline" else None
        exported = export(prediction.trace(), topology, setup.placement, job.collectives == "tiered", roofline_dtype)
        self.trace = exported.trace
        self.groups = group_entries(exported, setup.placement.gpus_per_domain)
        self.small_files = {
            "comm_groups.json": settings.groups_file(self.trace).encode(),
            "system.json": settings.system_file(topology.device, roofline_dtype).encode(),
            "network.yml": settings.network_file(exported.placement).encode(),
            "remote_memory.json": settings.remote_memory_file().encode(),
            "run.sh": settings.run_script(self.trace.ranks).encode(),
            "manifest.json": manifest_file(prediction, exported, self.groups),
        }

    @property
    def files(self) -> int:
        return self.trace.ranks + len(self.small_files)

    @cached_property
    def size_bytes(self) -> int:
        return int(file_sizes(self.trace).sum()) + sum(map(len, self.small_files.values()))

    def write(self, output: Path, progress: Progress | None = None) -> None:
        check_target(output, self.size_bytes, self.files)
        with staged(output) as folder:
            for done, (rank, content) in enumerate(encode_ranks(self.trace), 1):
                _write_file(f"{folder}/workload.{rank}.et", content)
                if progress:
                    progress(done, self.trace.ranks)
            for name, text in self.small_files.items():
                _write_file(f"{folder}/{name}", memoryview(text), executable=name.endswith(".sh"))


def _write_file(path: str, content: memoryview, executable: bool = False) -> None:
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o777 if executable else 0o666)
    try:
        while content:
            content = content[os.write(descriptor, content) :]
    finally:
        os.close(descriptor)
