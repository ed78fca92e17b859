schema_version: 1
description: Nodes of 8 A100 80 GB, 200 Gb/s a GPU between nodes
device:
  name: A100 SXM
  tflops: {fp32: 19.5, bf16: 312, fp16: 312}
  memory: 80 GiB
  memory_bandwidth: 2039 GB/s
  gemm_efficiency: 0.85
  attention_efficiency: 0.55
  memory_efficiency: 0.8
  kernel_latency: 2.5 us
tiers:
  - {name: scale_up, kind: switch, size: 8, bandwidth: 300 GB/s, efficiency: 0.78, latency: 1 us}
  - {name: scale_out, kind: switch, bandwidth: 25 GB/s, efficiency: 0.92, latency: 5 us}
sources:
  - "Peak rates: stas00/ml-engineering@744d01e, compute/accelerator/README.md"
  - "Memory and scale-out: ai-dynamo/aiconfigurator@095f58a"
  - "Kernel efficiencies and latency: large bf16 kernels measured on A100, ai-dynamo/aiconfigurator@095f58a"
  - "Scale-up bandwidth and efficiency: stas00/ml-engineering@744d01e, network/README.md"
  - "Scale-out efficiency: 45.9 of 50 GB/s between two H100 nodes, xxrjun/nccl-tests-cluster@455de4f"
