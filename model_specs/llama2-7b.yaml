schema_version: 1
description: Llama 2 7B
extends: llama
sizes:
  layers: 32
  hidden: 4096
  ffn: 11008
  heads: 32
  vocab: 32000
  context: 4096
