schema_version: 1
description: Qwen3 32B
extends: qwen3
sizes:
  layers: 64
  hidden: 5120
  ffn: 25600
  heads: 64
  kv_heads: 8
  head_dim: 128
  vocab: 151936
  context: 4096  # the pre-training length; the model was later stretched to 40,960
