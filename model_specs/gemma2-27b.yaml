schema_version: 1
description: Gemma 2 27B
extends: gemma2
sizes:
  layers: 46
  hidden: 4608
  ffn: 36864
  heads: 32
  kv_heads: 16
  head_dim: 128
  vocab: 256000
  window: 4096
  context: 8192
