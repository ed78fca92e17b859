schema_version: 1
description: Nodes of 8 B200, 400 Gb/s a GPU between nodes
device:
  name: B200
  tflops: {fp32: 80, bf16: 2250, fp16: 2250, fp8: 4500, fp4: 9000}
  memory: 180 GiB
  memory_bandwidth: 7700 GB/s
  gemm_efficiency: 0.74
  attention_efficiency: 0.44
  memory_efficiency: 0.8
  kernel_latency: 2.5 us
tiers:
  - {name: scale_up, kind: switch, size: 8, bandwidth: 900 GB/s, efficiency: 0.76, latency: 1 us}
  - {name: scale_out, kind: switch, bandwidth: 50 GB/s, efficiency: 0.92, latency: 5 us}
sources:
  - "Peak rates: stas00/ml-engineering@744d01e, compute/accelerator/README.md"
  - "Memory and scale-out: NVIDIA/dgxc-benchmarking@841f546"
  - "Kernel efficiencies: those of nvl72, scaled by the best matmuls of B200 and GB200 (78% and 73%) in stas00/ml-engineering@744d01e"
  - "Scale-up bandwidth and efficiency: stas00/ml-engineering@744d01e, network/README.md"
  - "Scale-out efficiency: 45.9 of 50 GB/s between two H100 nodes, xxrjun/nccl-tests-cluster@455de4f"
