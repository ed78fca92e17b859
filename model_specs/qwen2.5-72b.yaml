schema_version: 1
description: Qwen2.5 72B
extends: qwen2
sizes:
  layers: 80
  hidden: 8192
  ffn: 29568
  heads: 64
  kv_heads: 8
  vocab: 152064
  context: 4096  # the pre-training length; the model was later stretched to 131,072
