schema_version: 1
description: Mixtral 8x22B
extends: mixtral
sizes:
  layers: 56
  hidden: 6144
  ffn: 16384
  heads: 48
  kv_heads: 8
  experts: 8
  top_k: 2
  vocab: 32000
  context: 4096  # a usual training length; it accepts up to 65,536
