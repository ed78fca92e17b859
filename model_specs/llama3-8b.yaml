schema_version: 1
description: Llama 3 8B
extends: llama
sizes:
  layers: 32
  hidden: 4096
  ffn: 14336
  heads: 32
  kv_heads: 8
  vocab: 128256
  context: 8192
