schema_version: 1
description: Qwen3 235B-A22B
extends: qwen3-moe
sizes:
  layers: 94
  hidden: 4096
  ffn: 1536
  dense_ffn: 12288
  heads: 64
  kv_heads: 4
  head_dim: 128
  experts: 128
  top_k: 8
  vocab: 151936
  context: 4096
