schema_version: 1
name: racks
device:
  name: Sample
  tflops: {fp32: 50, bf16: 1000}
  memory: 80 GiB
  memory_bandwidth: 3 TB/s
tiers:
  - {name: scale_up, kind: switch, size: 4, bandwidth: 900, latency: 1 us, efficiency: 80%}
  - {name: scale_out, kind: switch, bandwidth: 50, latency: 5 us, oversubscription: 2}
