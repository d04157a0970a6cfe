# GPT-2: data, tensor and pipeline parallelism. Resize the mesh with --mesh dp=4,tp=4.
mesh: {pp: 2, dp: 2, tp: 2}

shard:
  input_ids: [dp, null]             # `labels` and masks follow by themselves
  # GPT-2's weights are [in, out], the other way round from Linear. Biases follow their weights.
  "*.mlp.c_fc.weight": [null, tp]
  "*.mlp.c_proj.weight": [tp, null]
  # c_attn holds q, k and v side by side, so its shards do not line up with the heads. That is right all the same,
  # but costs an exchange in each layer.
  "*.attn.c_attn.weight": [null, tp]
  "*.attn.c_proj.weight": [tp, null]
  # The vocabulary. This table is also lm_head.weight, which the last stage reads.
  "*wte.weight": [tp, null]

# Stages are balanced by cost. To choose them yourself, add `starts: [transformer.h.6]`.
stages: {axis: pp}

# A training step, for a model exported with `labels`.
# train:
#   loss: out0
#   optimizer: {kind: adamw, lr: 3e-4, weight_decay: 0.1}
