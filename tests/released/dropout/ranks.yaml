---
ircli: 1  # written by ircli
# This program runs up to the line `# end`.
name: p
rank: 0
world: 2
groups: {dp: [0, 1]}
inputs:
  x: {shape: [2, 8], dtype: f32, piece: {shape: [4, 8], box: [[0, 2], [0, 8]]}, init: 1.0, from: "forward.ir:3"}
params:
  w: {shape: [8], dtype: f32, piece: {shape: [8], box: [[0, 8]]}, init: 0.5, from: "forward.ir:4"}
ops:
  - {out: h, op: multiply, in: [x, w], shape: [2, 8], dtype: f32, from: "forward.ir:5"}
  - {out: a, op: dropout, in: [h], attrs: {rate: 0.25, offset: [0, 0], within: [4, 8]}, shape: [2, 8], dtype: f32, from: "forward.ir:6"}
  - {out: b, op: dropout, in: [h], attrs: {offset: [0, 0], within: [4, 8]}, shape: [2, 8], dtype: f32, from: "forward.ir:7"}
  - {out: s, op: add, in: [a, b], shape: [2, 8], dtype: f32, from: "forward.ir:8"}
  - {out: i, op: full, attrs: {shape: [], value: 0}, shape: [], dtype: f32, from: "forward.ir:9"}
  - {out: go, op: less, in: [i, 3], shape: [], dtype: bool, from: "forward.ir:10"}
  - {out: saved, op: full, attrs: {shape: [], value: 0, dtype: i64}, shape: [], dtype: i64, from: "forward.ir:11", reason: "kept for the backward pass"}
  - {out: ["n", "y", saved.9], op: while, in: [go, i, s, saved], shape: [[], [2, 8], []], dtype: [f32, f32, i64], from: "forward.ir:11", regions: {
      body: {args: [{j: {shape: [], dtype: f32}}, {v: {shape: [2, 8], dtype: f32}}, {saved.3: {shape: [], dtype: i64}}], ops: [
        {out: saved.6, op: add, in: [saved.3, 1], shape: [], dtype: i64, from: "forward.ir:11", reason: "kept for the backward pass"},
        {out: d, op: dropout, in: [v], attrs: {seed: 7, offset: [0, 0], within: [4, 8]}, shape: [2, 8], dtype: f32, from: "forward.ir:12"},
        {out: u, op: add, in: [d, v], shape: [2, 8], dtype: f32, from: "forward.ir:13"},
        {out: k, op: add, in: [j, 1], shape: [], dtype: f32, from: "forward.ir:14"},
        {out: again, op: less, in: [k, 3], shape: [], dtype: bool, from: "forward.ir:15"},
      ], yield: [again, k, u, saved.6]},
    }}
  - {out: loss, op: sum, in: ["y"], shape: [], dtype: f32, from: "forward.ir:18"}
  - {out: loss.1, op: all_reduce, in: [loss], attrs: {group: dp, reduce: sum}, shape: [], dtype: f32, from: "forward.ir:18", reason: "sum reduces a sharded dimension, which leaves a sum over dp pending; the output `loss` needs the result"}
  - {out: loss.grad, op: full, attrs: {shape: [], value: 1}, shape: [], dtype: f32, from: "forward.ir:18", phase: backward}
  - {out: y.grad, op: broadcast_to, in: [loss.grad], attrs: {shape: [2, 8]}, shape: [2, 8], dtype: f32, from: "forward.ir:18", phase: backward}
  - {out: n.back.12, op: greater, in: [saved.9, 0], shape: [], dtype: bool, from: "forward.ir:11", phase: backward}
  - {out: [n.back.13, s.grad], op: while, in: [n.back.12, saved.9, y.grad], shape: [[], [2, 8]], dtype: [i64, f32], from: "forward.ir:11", phase: backward, regions: {
      body: {args: [{n.back.1: {shape: [], dtype: i64}}, {n.back.5: {shape: [2, 8], dtype: f32}}], ops: [
        {out: n.back.9.grad, op: dropout, in: [n.back.5], attrs: {seed: 7, offset: [0, 0], within: [4, 8]}, shape: [2, 8], dtype: f32, from: "forward.ir:12", phase: backward},
        {out: n.back.9.grad.1, op: add, in: [n.back.5, n.back.9.grad], shape: [2, 8], dtype: f32, from: "forward.ir:12", phase: backward},
        {out: n.back.10, op: subtract, in: [n.back.1, 1], shape: [], dtype: i64, from: "forward.ir:11", phase: backward},
        {out: n.back.11, op: greater, in: [n.back.10, 0], shape: [], dtype: bool, from: "forward.ir:11", phase: backward},
      ], yield: [n.back.11, n.back.10, n.back.9.grad.1]},
    }}
  - {out: h.grad, op: dropout, in: [s.grad], attrs: {offset: [0, 0], within: [4, 8]}, shape: [2, 8], dtype: f32, from: "forward.ir:7", phase: backward}
  - {out: h.grad.1, op: dropout, in: [s.grad], attrs: {rate: 0.25, offset: [0, 0], within: [4, 8]}, shape: [2, 8], dtype: f32, from: "forward.ir:6", phase: backward}
  - {out: h.grad.2, op: add, in: [h.grad, h.grad.1], shape: [2, 8], dtype: f32, from: "forward.ir:6", phase: backward}
  - {out: h.back.1, op: multiply, in: [h.grad.2, x], shape: [2, 8], dtype: f32, from: "forward.ir:5", phase: backward}
  - {out: w.grad, op: sum, in: [h.back.1], attrs: {axis: [0]}, shape: [8], dtype: f32, from: "forward.ir:5", phase: backward}
  - {out: w.grad.1, op: all_reduce, in: [w.grad], attrs: {group: dp, reduce: sum}, shape: [8], dtype: f32, from: "forward.ir:5", phase: backward, reason: "sum reduces a sharded dimension, which leaves a sum over dp pending; the output `w.grad` needs the result"}
outputs:
  "y": {piece: {shape: [4, 8], box: [[0, 2], [0, 8]]}, from: "forward.ir:19"}
  loss: {value: loss.1, piece: {shape: [], box: []}, from: "forward.ir:19"}
  w.grad: {value: w.grad.1, piece: {shape: [8], box: [[0, 8]]}}
# end
---
ircli: 1  # written by ircli
# This program runs up to the line `# end`.
name: p
rank: 1
world: 2
groups: {dp: [0, 1]}
inputs:
  x: {shape: [2, 8], dtype: f32, piece: {shape: [4, 8], box: [[2, 4], [0, 8]]}, init: 1.0, from: "forward.ir:3"}
params:
  w: {shape: [8], dtype: f32, piece: {shape: [8], box: [[0, 8]]}, init: 0.5, from: "forward.ir:4"}
ops:
  - {out: h, op: multiply, in: [x, w], shape: [2, 8], dtype: f32, from: "forward.ir:5"}
  - {out: a, op: dropout, in: [h], attrs: {rate: 0.25, offset: [2, 0], within: [4, 8]}, shape: [2, 8], dtype: f32, from: "forward.ir:6"}
  - {out: b, op: dropout, in: [h], attrs: {offset: [2, 0], within: [4, 8]}, shape: [2, 8], dtype: f32, from: "forward.ir:7"}
  - {out: s, op: add, in: [a, b], shape: [2, 8], dtype: f32, from: "forward.ir:8"}
  - {out: i, op: full, attrs: {shape: [], value: 0}, shape: [], dtype: f32, from: "forward.ir:9"}
  - {out: go, op: less, in: [i, 3], shape: [], dtype: bool, from: "forward.ir:10"}
  - {out: saved, op: full, attrs: {shape: [], value: 0, dtype: i64}, shape: [], dtype: i64, from: "forward.ir:11", reason: "kept for the backward pass"}
  - {out: ["n", "y", saved.9], op: while, in: [go, i, s, saved], shape: [[], [2, 8], []], dtype: [f32, f32, i64], from: "forward.ir:11", regions: {
      body: {args: [{j: {shape: [], dtype: f32}}, {v: {shape: [2, 8], dtype: f32}}, {saved.3: {shape: [], dtype: i64}}], ops: [
        {out: saved.6, op: add, in: [saved.3, 1], shape: [], dtype: i64, from: "forward.ir:11", reason: "kept for the backward pass"},
        {out: d, op: dropout, in: [v], attrs: {seed: 7, offset: [2, 0], within: [4, 8]}, shape: [2, 8], dtype: f32, from: "forward.ir:12"},
        {out: u, op: add, in: [d, v], shape: [2, 8], dtype: f32, from: "forward.ir:13"},
        {out: k, op: add, in: [j, 1], shape: [], dtype: f32, from: "forward.ir:14"},
        {out: again, op: less, in: [k, 3], shape: [], dtype: bool, from: "forward.ir:15"},
      ], yield: [again, k, u, saved.6]},
    }}
  - {out: loss, op: sum, in: ["y"], shape: [], dtype: f32, from: "forward.ir:18"}
  - {out: loss.1, op: all_reduce, in: [loss], attrs: {group: dp, reduce: sum}, shape: [], dtype: f32, from: "forward.ir:18", reason: "sum reduces a sharded dimension, which leaves a sum over dp pending; the output `loss` needs the result"}
  - {out: loss.grad, op: full, attrs: {shape: [], value: 1}, shape: [], dtype: f32, from: "forward.ir:18", phase: backward}
  - {out: y.grad, op: broadcast_to, in: [loss.grad], attrs: {shape: [2, 8]}, shape: [2, 8], dtype: f32, from: "forward.ir:18", phase: backward}
  - {out: n.back.12, op: greater, in: [saved.9, 0], shape: [], dtype: bool, from: "forward.ir:11", phase: backward}
  - {out: [n.back.13, s.grad], op: while, in: [n.back.12, saved.9, y.grad], shape: [[], [2, 8]], dtype: [i64, f32], from: "forward.ir:11", phase: backward, regions: {
      body: {args: [{n.back.1: {shape: [], dtype: i64}}, {n.back.5: {shape: [2, 8], dtype: f32}}], ops: [
        {out: n.back.9.grad, op: dropout, in: [n.back.5], attrs: {seed: 7, offset: [2, 0], within: [4, 8]}, shape: [2, 8], dtype: f32, from: "forward.ir:12", phase: backward},
        {out: n.back.9.grad.1, op: add, in: [n.back.5, n.back.9.grad], shape: [2, 8], dtype: f32, from: "forward.ir:12", phase: backward},
        {out: n.back.10, op: subtract, in: [n.back.1, 1], shape: [], dtype: i64, from: "forward.ir:11", phase: backward},
        {out: n.back.11, op: greater, in: [n.back.10, 0], shape: [], dtype: bool, from: "forward.ir:11", phase: backward},
      ], yield: [n.back.11, n.back.10, n.back.9.grad.1]},
    }}
  - {out: h.grad, op: dropout, in: [s.grad], attrs: {offset: [2, 0], within: [4, 8]}, shape: [2, 8], dtype: f32, from: "forward.ir:7", phase: backward}
  - {out: h.grad.1, op: dropout, in: [s.grad], attrs: {rate: 0.25, offset: [2, 0], within: [4, 8]}, shape: [2, 8], dtype: f32, from: "forward.ir:6", phase: backward}
  - {out: h.grad.2, op: add, in: [h.grad, h.grad.1], shape: [2, 8], dtype: f32, from: "forward.ir:6", phase: backward}
  - {out: h.back.1, op: multiply, in: [h.grad.2, x], shape: [2, 8], dtype: f32, from: "forward.ir:5", phase: backward}
  - {out: w.grad, op: sum, in: [h.back.1], attrs: {axis: [0]}, shape: [8], dtype: f32, from: "forward.ir:5", phase: backward}
  - {out: w.grad.1, op: all_reduce, in: [w.grad], attrs: {group: dp, reduce: sum}, shape: [8], dtype: f32, from: "forward.ir:5", phase: backward, reason: "sum reduces a sharded dimension, which leaves a sum over dp pending; the output `w.grad` needs the result"}
outputs:
  "y": {piece: {shape: [4, 8], box: [[2, 4], [0, 8]]}, from: "forward.ir:19"}
  loss: {value: loss.1, piece: {shape: [], box: []}, from: "forward.ir:19"}
  w.grad: {value: w.grad.1, piece: {shape: [8], box: [[0, 8]]}}
# end
