schema_version: 1
description: DLRM, a recommender with sharded embedding tables, at the sizes of Meta's dlrm_s_benchmark

sizes:
  tables: 8
  rows: 1_000_000
  embedding_dim: 64
  lookups: 100  # rows that a sample pools from each table
  dense_features: 512
  bottom_hidden: 512
  hidden: 1024  # of the top MLP
  layers: 1  # pairs of square layers in the top MLP
  context: 1  # a sequence is one sample

dims:
  T: tables
  R: rows
  D: embedding_dim
  L: lookups
  A: dense_features
  F: bottom_hidden
  I: embedding_dim + tables * (tables + 1) / 2
  M: hidden
  N: hidden
  O: 1

blocks:
  features:
    data: {indices: B S T L}
    features: {dense: B S A}
    params: {tables: T R D, w_in: A F, b_in: F, w_out: F D, b_out: D, w_top: I M, b_top: M}
    forward:
      lookup: embedding_bag(indices, tables)
      bottom.first: einsum(dense, w_in, bias=b_in) -> B S F
      bottom.second: einsum(relu(bottom.first), w_out, bias=b_out) -> B S D
      pairs: interact(relu(bottom.second), lookup) -> B S I
      top: einsum(pairs, w_top, bias=b_top) -> B S M

  # A dim stands once in a tensor, so square layers go from M to N and back.
  layer:
    input: {x: B S M}
    params: {w_first: M N, b_first: N, w_second: N M, b_second: M}
    forward:
      first: einsum(relu(x), w_first, bias=b_first) -> B S N
      second: einsum(relu(first), w_second, bias=b_second) -> B S M

  head:
    input: {x: B S M}
    data: {clicks: B S O}
    params: {w: M O, b: O}
    forward:
      logit: einsum(relu(x), w, bias=b) -> B S O
      loss: logistic_loss(logit, clicks)

stack:
  - features
  - {block: layer, repeat: layers}
  - head

batch_per_gpu: 2048
job: {zero: 0}
