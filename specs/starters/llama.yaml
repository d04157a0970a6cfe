# Llama and its relatives (Mistral, SmolLM, Qwen): data, tensor and pipeline parallelism.
# Resize the mesh with --mesh dp=4,tp=8. Choose a tp that divides the number of key-value heads.
mesh: {pp: 2, dp: 2, tp: 2}

shard:
  input_ids: [dp, null]             # `labels` and masks follow by themselves
  # A Linear weight is [out, in]. Sharding `out` gives each rank some of the heads, or some of the MLP's columns.
  "*.q_proj.weight": [tp, null]
  "*.k_proj.weight": [tp, null]
  "*.v_proj.weight": [tp, null]
  "*.gate_proj.weight": [tp, null]
  "*.up_proj.weight": [tp, null]
  # Sharding `in` of the next matrix consumes those shards, and costs one all-reduce.
  "*.o_proj.weight": [null, tp]
  "*.down_proj.weight": [null, tp]
  # The vocabulary. If these two are tied they are one parameter.
  "*embed_tokens.weight": [tp, null]
  lm_head.weight: [tp, null]

# Stages are balanced by cost. To choose them yourself, add `starts: [model.layers.16]`.
stages: {axis: pp}

# Sequence parallelism: between the blocks, each rank of tp keeps only some of the positions.
# activations:
#   "*.input_layernorm:in": [dp, tp, null]
#   "*.post_attention_layernorm:in": [dp, tp, null]

# A training step, for a model exported with `labels`.
# train:
#   loss: out0
#   optimizer: {kind: adamw, lr: 3e-4, weight_decay: 0.1}
#   clip_norm: 1.0
