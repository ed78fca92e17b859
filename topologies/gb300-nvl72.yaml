schema_version: 1
description: GB300 NVL72 racks, 800 Gb/s a GPU between racks
device:
  name: GB300
  tflops: {fp32: 80, bf16: 2500, fp16: 2500, fp8: 5000, fp4: 15000}
  memory: 277.5 GiB
  memory_bandwidth: 8000 GB/s
  gemm_efficiency: 0.69
  attention_efficiency: 0.41
  memory_efficiency: 0.8
  kernel_latency: 2.5 us
tiers:
  - {name: scale_up, kind: switch, size: 72, bandwidth: 900 GB/s, efficiency: 0.76, latency: 1 us}
  - {name: scale_out, kind: switch, bandwidth: 100 GB/s, efficiency: 0.92, latency: 5 us}
sources:
  - "Peak rates: stas00/ml-engineering@744d01e, compute/accelerator/README.md"
  - "Memory: NVIDIA/dgxc-benchmarking@841f546; visible size, NVLink and scale-out: ai-dynamo/aiconfigurator@095f58a"
  - "Kernel efficiencies and latency: large bf16 kernels measured on GB200, ai-dynamo/aiconfigurator@095f58a; none found for GB300"
  - "Scale-up efficiency: that of B200 rings, stas00/ml-engineering@744d01e, network/README.md"
  - "Scale-out efficiency: 45.9 of 50 GB/s between two H100 nodes, xxrjun/nccl-tests-cluster@455de4f"
