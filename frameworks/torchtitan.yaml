schema_version: 1
description: torchtitan, with FSDP2 and DTensor
gradient_dtype: fp32
vocab_multiple: 1
fuse_projections: false
regather_inputs: false
defer_replicated_gradients: false
log_every_step: false
overlap_grad_reduce: true
# Under ZeRO 0 and 1 alone: the 25 MiB of PyTorch's DistributedDataParallel.
bucket_elements: 6_553_600
bucket_elements_per_rank: 1
selective: attention
job: {zero: 3}
