schema_version: 1
description: Nodes of 8 H200, 400 Gb/s a GPU between nodes
device:
  name: H200 SXM
  tflops: {fp32: 67, bf16: 989, fp16: 989, fp8: 1979}
  memory: 141 GiB
  memory_bandwidth: 4800 GB/s
  gemm_efficiency: 0.8
  attention_efficiency: 0.54
  memory_efficiency: 0.8
  kernel_latency: 2.5 us
tiers:
  - {name: scale_up, kind: switch, size: 8, bandwidth: 450 GB/s, efficiency: 0.8, latency: 1 us}
  - {name: scale_out, kind: switch, bandwidth: 50 GB/s, efficiency: 0.92, latency: 5 us}
sources:
  - "Peak rates: stas00/ml-engineering@744d01e, compute/accelerator/README.md; memory too"
  - "Scale-out: ai-dynamo/aiconfigurator@095f58a"
  - "Kernel efficiencies and latency: large bf16 kernels measured on H100, ai-dynamo/aiconfigurator@095f58a; GEMMs capped at the best in stas00/ml-engineering@744d01e"
  - "Scale-up bandwidth and efficiency: stas00/ml-engineering@744d01e, network/README.md"
  - "Scale-out efficiency: 45.9 of 50 GB/s between two H100 nodes, xxrjun/nccl-tests-cluster@455de4f"
