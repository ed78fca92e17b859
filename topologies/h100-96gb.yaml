schema_version: 1
description: Nodes of 8 H100 with 96 GB of HBM2e, capped at 500 W
device:
  name: H100 96 GB
  tflops: {fp32: 67, bf16: 989, fp16: 989, fp8: 1979}
  memory: 96 GiB
  memory_bandwidth: 2400 GB/s
  gemm_efficiency: 0.8
  attention_efficiency: 0.54
  memory_efficiency: 0.8
  kernel_latency: 2.5 us
tiers:
  - {name: scale_up, kind: switch, size: 8, bandwidth: 450 GB/s, efficiency: 0.8, latency: 1 us}
  - {name: scale_out, kind: switch, bandwidth: 50 GB/s, efficiency: 0.92, latency: 5 us}
sources:
  - "Memory: pytorch/torchtitan@b5bcd76, benchmarks/llama3_h100_202412_torchtitan.md"
  - "Everything else is assumed to be as in dgx-h100. The peak rate under the power cap is not published, so compute times are optimistic"
