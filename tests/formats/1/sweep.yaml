schema_version: 1
base: {model: spec.yaml, topology: topology.yaml, gpus: 4}
grid:
  tp: [1, 2, 3]
exclude: [{tp: 1}]
extra: [{tp: 4, layers: 1}]
action: simulate
timeout: 10 min
