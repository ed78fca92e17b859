#    stg sweep examples/sweep-nvl72-against-h100.yaml -o machines
schema_version: 1
description: How does NVL72 compare with DGX H100 at 576 GPUs? No degree is given, so each point gets its own best plan.
base: {gpus: 576, global_batch: 1152, seq_len: 8192}
grid:
  topology: [nvl72, dgx-h100]
  model: [llama3-70b, llama3.1-405b]
  dtype: [bf16, fp8]
