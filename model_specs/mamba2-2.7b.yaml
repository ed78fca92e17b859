schema_version: 1
description: Mamba-2 2.7B
extends: mamba2
sizes:
  layers: 64
  hidden: 2560
  heads: 80
  groups: 1
  vocab: 50288
  tied: true
