schema_version: 1
description: Mistral 7B
extends: mistral
sizes:
  layers: 32
  hidden: 4096
  ffn: 14336
  heads: 32
  kv_heads: 8
  vocab: 32000
  window: 4096
  context: 4096  # its window; it accepts up to 32,768
