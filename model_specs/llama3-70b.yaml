schema_version: 1
description: Llama 3 70B
extends: llama
sizes:
  layers: 80
  hidden: 8192
  ffn: 28672
  heads: 64
  kv_heads: 8
  vocab: 128256
  context: 8192
