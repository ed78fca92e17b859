# Nodes of 8 GPUs, pods of 16 nodes, and a spine with a quarter of the pods' bandwidth:
#
#   stg estimate --model llama3-70b --gpus 512 --topology examples/oversubscribed.yaml

schema_version: 1
description: H100 pods under an oversubscribed spine
device:
  name: H100 SXM
  tflops: {fp32: 67, bf16: 989, fp16: 989}
  memory: 80 GiB
  memory_bandwidth: 3.35 TB/s
  gemm_efficiency: 80%
  attention_efficiency: 54%
tiers:
  - {name: scale_up, kind: switch, size: 8, bandwidth: 450 GB/s, efficiency: 80%, latency: 1 us}
  - {name: pod, kind: switch, size: 16, bandwidth: 400 Gb/s, efficiency: 92%, latency: 5 us}
  - {name: spine, kind: switch, bandwidth: 400 Gb/s, efficiency: 92%, latency: 8 us, oversubscription: 4}
