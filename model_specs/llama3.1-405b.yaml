schema_version: 1
description: Llama 3.1 405B
extends: llama
sizes:
  layers: 126
  hidden: 16384
  ffn: 53248
  heads: 128
  kv_heads: 8
  vocab: 128256
  context: 8192  # the pre-training length; the model was later stretched to 131,072
