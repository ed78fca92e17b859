#    stg sweep examples/sweep-llama3-70b-plans.yaml -o plans
schema_version: 1
description: Which plan is best for llama3-70b on one NVL72? Each point is the planner's choice for its tp and pp.
base: {model: llama3-70b, topology: nvl72, gpus: 72, global_batch: 288}
grid:
  tp: [1, 2, 4, 8]
  pp: [1, 2, 3, 4, 6, 9]
exclude:
  - {tp: 8, pp: [2, 4, 6]}  # these do not divide 72
  - {tp: 4, pp: 4}
search: true
