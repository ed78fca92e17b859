schema_version: 1
model: spec.yaml
topology: topology.yaml
framework: framework.yaml
gpus: 8
tp: 2
pp: 2
global_batch: 8
set: {topology.scale_out.bandwidth: 800 Gb/s}
stragglers: {2: 1.5}
