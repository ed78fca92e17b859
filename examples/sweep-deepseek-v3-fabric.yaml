#    stg sweep examples/sweep-deepseek-v3-fabric.yaml -o fabric
schema_version: 1
description: >
  How does deepseek-v3 on 1,024 GB200s respond to the size of an NVLink domain, and to the bandwidth between domains?
  The planner chooses pp, ep, ZeRO and the schedule for each fabric.
base: {model: deepseek-v3, gpus: 1024, global_batch: 8192, seq_len: 4096, tp: 1, cp: 1, micro_batch: 1, recompute: none}
grid:
  topology.scale_up.size: [8, 16, 32, 64, 128]
  topology.scale_out.bandwidth: [200 Gb/s, 400 Gb/s, 800 Gb/s, 1600 Gb/s]
search: true
