schema_version: 1
description: Mixtral 8x7B
extends: mixtral
sizes:
  layers: 32
  hidden: 4096
  ffn: 14336
  heads: 32
  kv_heads: 8
  experts: 8
  top_k: 2
  vocab: 32000
  context: 4096  # a usual training length; it accepts up to 32,768
