schema_version: 1
description: Qwen3 30B-A3B
extends: qwen3-moe
sizes:
  layers: 48
  hidden: 2048
  ffn: 768
  heads: 32
  kv_heads: 4
  head_dim: 128
  experts: 128
  top_k: 8
  vocab: 151936
  context: 4096
