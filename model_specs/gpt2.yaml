schema_version: 1
description: GPT-2 124M
extends: gpt
sizes:
  layers: 12
  hidden: 768
  heads: 12
  vocab: 50257
  context: 1024
