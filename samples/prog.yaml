# A two-stage MLP on 8 ranks: pipeline x data x tensor parallel.
#
#   ircli partition samples/prog.yaml --rank 1      one rank's program, and a summary
#   ircli verify samples/prog.yaml                  all ranks against one device
#
# Only the inputs and the weights have layouts. ircli works out the rest: one all-reduce
# per stage, a send between the stages, and a sum over dp for the loss.
ircli: 1
name: mlp
dims: {batch: 8}               # change it with --dim batch=32
mesh: {pp: 2, dp: 2, tp: 2}    # ranks 0..7; the last axis varies fastest. Change it with --mesh tp=4

inputs:
  # `shard` has an entry per dimension: the rows are sharded over dp. `at` keeps a value to one stage.
  x: {shape: [batch, 16], dtype: f32, shard: [dp, null], at: {pp: 0}}
  target: {shape: [batch, 4], dtype: f32, shard: [dp, null], at: {pp: 1}}

params:
  # In each stage the first weight is column-parallel and the second row-parallel,
  # so nothing moves between the two products.
  up0: {shape: [16, 32], shard: [null, tp], at: {pp: 0}}
  down0: {shape: [32, 16], shard: [tp, null], at: {pp: 0}}
  up1: {shape: [16, 32], shard: [null, tp], at: {pp: 1}}
  down1: {shape: [32, 4], shard: [tp, null], at: {pp: 1}}

ops:
  # An op runs where its weights are.
  - {out: h0, op: matmul, in: [x, up0]}
  - {out: a0, op: gelu, in: [h0]}
  - {out: y0, op: matmul, in: [a0, down0]}
  # An entry may also be a line of the text form.
  - r = add(x, y0)
  - h1 = matmul(r, up1)
  - a1 = gelu(h1)
  - y = matmul(a1, down1)
  - error = subtract(y, target)
  - squared = square(error)
  - {out: loss, op: mean, in: [squared], attrs: {axis: [0, 1]}}

outputs: [loss]
