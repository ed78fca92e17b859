schema_version: 1
description: Llama 3.2 1B
extends: llama
sizes:
  layers: 16
  hidden: 2048
  ffn: 8192
  heads: 32
  kv_heads: 8
  vocab: 128256
  context: 8192  # the pre-training length; the model was later stretched to 131,072
  tied: true
