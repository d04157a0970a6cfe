# BERT and RoBERTa: data and tensor parallelism. Choose a tp that divides the number of heads.
mesh: {dp: 2, tp: 2}

parallel: {data: dp, tensor: tp}

# A pipeline: add pp to the mesh.
# stages: {axis: pp}

# A training step, for a model exported with `labels`.
# train:
#   loss: out0
#   optimizer: {kind: adamw, lr: 2e-5}
