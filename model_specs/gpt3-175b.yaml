schema_version: 1
description: GPT-3 175B
extends: gpt
sizes:
  layers: 96
  hidden: 12288
  heads: 96
  vocab: 50257
  context: 2048
