# Llama 3 8B with attention and MLP side by side. Only the forward pass is written; stg finds that the two
# branches can share their collectives:
#
#   stg explain --model examples/parallel-block.yaml --gpus 8 --tp 8

schema_version: 1
extends: llama3-8b
blocks:
  layer:
    input: {x: B S M}
    params: {norm: M, wq: M K G D, wk: M K D, wv: M K D, wo: K G D M, w_gate: M F, w_up: M F, w_down: F M}
    forward:
      h: rmsnorm(x, norm)
      q: einsum(h, wq) -> B S K G D
      k: einsum(h, wk) -> B S K D
      v: einsum(h, wv) -> B S K D
      gate: einsum(h, w_gate) -> B S F
      up: einsum(h, w_up) -> B S F
      a: attention(rope(q), rope(k), v, causal=true)
      attended: einsum(a, wo) -> B S M
      mixed: einsum(swiglu(gate, up), w_down) -> B S M
      y: add(x, attended, mixed)
