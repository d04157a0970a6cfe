# GPT-2: data, tensor and pipeline parallelism. Resize the mesh with --mesh dp=4,tp=4.
mesh: {pp: 2, dp: 2, tp: 2}

parallel: {data: dp, tensor: tp}

# Stages are balanced by cost. To choose them yourself, add `starts: [transformer.h.6]`.
stages: {axis: pp}

# A training step, for a model exported with `labels`.
# train:
#   loss: out0
#   optimizer: {kind: adamw, lr: 3e-4, weight_decay: 0.1}
