# A plan says how to distribute a program without editing it. Give it to any command with --plan, and see what its
# patterns match with `ircli inspect PROG --plan plan.yaml`.
mesh: {dp: 2, tp: 2}      # resize it with --mesh dp=4,tp=8

# The role of each axis. The layouts are then derived from the graph, and `shard` overrides them.
# parallel: {data: dp, tensor: tp}

# Names or globs of inputs and parameters, each with the mesh axis that shards each dimension, or null. The first match
# wins, and ircli works out all other layouts.
# shard:
#   input_ids: [dp, null]
#   "*.up_proj.weight": [tp, null]
#   "*.down_proj.weight": [null, tp]

# Pipeline stages, balanced by cost. The mesh then needs the axis pp.
# stages: {axis: pp}

# This makes the program one training step:
# train:
#   loss: out0
#   optimizer: {kind: adamw, lr: 3e-4, weight_decay: 0.1}
#   clip_norm: 1.0
#   zero: {stage: 1, axis: dp}
