# The spec that docs/your-own-model.md builds: attention with shared KV heads, then a plain MLP.
schema_version: 1
description: A small decoder, written from nothing

sizes:
  layers: 12
  hidden: 2048
  heads: 16
  kv_heads: 4
  ffn: 4 * hidden
  vocab: 32000
  context: 4096

dims:
  M: hidden
  K: kv_heads
  G: heads / kv_heads
  D: hidden / heads
  F: ffn
  V: vocab

blocks:
  embedding:
    data: {tokens: B S}
    params: {table: V M}
    forward:
      lookup: embedding(tokens, table)

  layer:
    input: {x: B S M}
    params: {scale1: M, wq: M K G D, wk: M K D, wv: M K D, wo: K G D M, scale2: M, up: M F, down: F M}
    forward:
      h: rmsnorm(x, scale1)
      q: einsum(h, wq) -> B S K G D
      k: einsum(h, wk) -> B S K D
      v: einsum(h, wv) -> B S K D
      mixed: attention(rope(q), rope(k), v, causal=true)
      out: einsum(mixed, wo) -> B S M
      middle: add(x, out)
      wide: einsum(rmsnorm(middle, scale2), up) -> B S F
      narrow: einsum(gelu(wide), down) -> B S M
      y: add(middle, narrow)

  head:
    input: {x: B S M}
    data: {labels: B S}
    params: {scale: M, table: V M}
    forward:
      logits: einsum(rmsnorm(x, scale), table) -> B S V
      loss: cross_entropy(logits, labels)

stack:
  - embedding
  - {block: layer, repeat: layers}
  - head

sharding:
  tensor: [K, F, V]
  vocabulary: V
