schema_version: 1
description: Megatron-Core with Transformer Engine
gradient_dtype: fp32
vocab_multiple: 128
fuse_projections: true
regather_inputs: true
defer_replicated_gradients: true
log_every_step: true
overlap_grad_reduce: true
bucket_elements: 40_000_000
bucket_elements_per_rank: 1_000_000
selective: attention
