schema_version: 1
name: sample
sizes: {layers: 2, hidden: 64, ffn: 4 * hidden, vocab: 128, context: 32}
dims: {M: hidden, F: ffn, V: vocab}
blocks:
  embedding:
    data: {tokens: B S}
    params: {table: V M}
    forward:
      lookup: embedding(tokens, table)
  layer:
    input: {x: B S M}
    params: {scale: M, up: M F, down: F M}
    forward:
      wide: einsum(rmsnorm(x, scale), up) -> B S F
      narrow: einsum(gelu(wide), down) -> B S M
      y: add(x, narrow)
  head:
    input: {x: B S M}
    data: {labels: B S}
    params: {table: V M}
    forward:
      logits: einsum(x, table) -> B S V
      loss: cross_entropy(logits, labels)
stack: [embedding, {block: layer, repeat: layers}, head]
sharding: {tensor: [F, V], vocabulary: V}
job: {micro_batch: 2}
