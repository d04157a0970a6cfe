# BERT and RoBERTa: data and tensor parallelism. Choose a tp that divides the number of heads.
mesh: {dp: 2, tp: 2}

shard:
  input_ids: [dp, null]             # `attention_mask` and `labels` follow by themselves
  # A Linear weight is [out, in]. Sharding `out` gives each rank some of the heads, or some of the MLP's columns.
  # Biases follow their weights.
  "*.query.weight": [tp, null]
  "*.key.weight": [tp, null]
  "*.value.weight": [tp, null]
  "*.intermediate.dense.weight": [tp, null]
  # The second matrix of both the attention and the MLP. Sharding `in` consumes those shards, at one all-reduce each.
  "*.output.dense.weight": [null, tp]

# A pipeline: add pp to the mesh.
# stages: {axis: pp}

# A training step, for a model exported with `labels`.
# train:
#   loss: out0
#   optimizer: {kind: adamw, lr: 2e-5}
