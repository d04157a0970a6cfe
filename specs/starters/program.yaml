# A small MLP on 4 ranks, to start from.
#
#   ircli partition prog.yaml --rank 1     one rank's program, and what changed
#   ircli verify prog.yaml                 all ranks against one device
#   ircli list ops                         the ops and their attributes
ircli: 1
name: mlp
dims: {batch: 8}          # named sizes; change one with --dim batch=32
mesh: {dp: 2, tp: 2}      # ranks 0..3; resize it with --mesh tp=4

inputs:
  # `shard` has an entry per dimension: the mesh axis that shards it, or null. ircli works out all other layouts.
  x: {shape: [batch, 16], dtype: f32, shard: [dp, null]}

params:
  up: {shape: [16, 64], shard: [null, tp]}
  down: {shape: [64, 16], shard: [tp, null]}

ops:
  - h = matmul(x, up)
  - a = gelu(h)
  - y = matmul(a, down)
  - squared = square(y)
  - {out: loss, op: mean, in: [squared], attrs: {axis: [0, 1]}}     # an op may also be a mapping

outputs: [loss]

# This makes it one training step:
# train:
#   loss: loss
#   optimizer: {kind: adamw, lr: 3e-4}
