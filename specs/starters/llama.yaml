# Llama and its relatives (Mistral, SmolLM, Qwen, Phi): data, tensor and pipeline parallelism.
# Resize the mesh with --mesh dp=4,tp=8. `ircli inspect PROG --plan THIS` shows the layouts that follow.
mesh: {pp: 2, dp: 2, tp: 2}

parallel:
  data: dp
  tensor: tp
  sequence: false    # true: between the blocks, each rank of tp keeps only some of the tokens

# Stages are balanced by cost. To choose them yourself, add `starts: [model.layers.16]`.
stages: {axis: pp}

# A training step, for a model exported with `labels`.
# train:
#   loss: out0
#   optimizer: {kind: adamw, lr: 3e-4, weight_decay: 0.1}
#   clip_norm: 1.0
