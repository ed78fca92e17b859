schema_version: 1
description: Llama 2 70B
extends: llama
sizes:
  layers: 80
  hidden: 8192
  ffn: 28672
  heads: 64
  kv_heads: 8
  vocab: 32000
  context: 4096
