schema_version: 1
description: Nodes of 8 A100 80 GB, 200 Gb/s a GPU between nodes
device:
  name: A100 SXM
  tflops: {fp32: 19.5, bf16: 312, fp16: 312}
  memory: 80 GiB
  memory_bandwidth: 2039 GB/s
  multiprocessors: 108
  sustained_clock: 0.863
  gemm_efficiency: 0.936
  gemm_ramp: 232
  attention_efficiency: 0.57
  attention_ramp: 115
  attention_backward: 0.85
  memory_efficiency: 0.724
  kernel_latency: 2.02 us
tiers:
  - name: scale_up
    kind: switch
    size: 8
    bandwidth: 300 GB/s
    efficiency: 0.701
    latency: 0.872 us
    startup: 10.1 us
    ramp: 31.8 us
    own_share: 0.272
  - {name: scale_out, kind: switch, bandwidth: 25 GB/s, efficiency: 0.92, latency: 7.36 us}
sources:
  - "Peak rates: stas00/ml-engineering@744d01e, compute/accelerator/README.md"
  - "Memory and scale-out: ai-dynamo/aiconfigurator@095f58a"
  - "Kernel efficiencies and latency: large bf16 kernels measured on A100, ai-dynamo/aiconfigurator@095f58a"
  - "Scale-up bandwidth and efficiency: stas00/ml-engineering@744d01e, network/README.md"
  - "Scale-out efficiency: 45.9 of 50 GB/s between two H100 nodes, xxrjun/nccl-tests-cluster@455de4f"
