ircli: 1
# This program runs up to the line `# end`.
name: llama
dims: {batch: 4, ffn: 8, head: "hidden / heads", heads: 4, hidden: 8, kv_heads: 1, length: 8, vocab: 16}
mesh: {pp: 2, cp: 2, tp: 2, dp: 1}
inputs:
  input_ids: {shape: [batch, length], dtype: i64, from: "forward.yaml:4"}
  labels: {shape: [batch, length], dtype: i64, from: "forward.yaml:5"}
params:
  model.embed_tokens.weight: {shape: [vocab, hidden], dtype: f32, from: "forward.yaml:7"}
  model.layers.0.input_layernorm.weight: {shape: [hidden], dtype: f32, from: "forward.yaml:13"}
  model.layers.0.self_attn.q_proj.weight: {shape: ["heads * head", hidden], dtype: f32, from: "forward.yaml:20"}
  model.layers.0.self_attn.k_proj.weight: {shape: ["kv_heads * head", hidden], dtype: f32, from: "forward.yaml:21"}
  model.layers.0.self_attn.v_proj.weight: {shape: ["kv_heads * head", hidden], dtype: f32, from: "forward.yaml:22"}
  model.layers.0.self_attn.o_proj.weight: {shape: [hidden, "heads * head"], dtype: f32, from: "forward.yaml:23"}
  model.layers.0.post_attention_layernorm.weight: {shape: [hidden], dtype: f32, from: "forward.yaml:13"}
  model.layers.0.mlp.gate_proj.weight: {shape: [ffn, hidden], dtype: f32, from: "forward.yaml:34"}
  model.layers.0.mlp.up_proj.weight: {shape: [ffn, hidden], dtype: f32, from: "forward.yaml:35"}
  model.layers.0.mlp.down_proj.weight: {shape: [hidden, ffn], dtype: f32, from: "forward.yaml:36"}
  model.layers.1.input_layernorm.weight: {shape: [hidden], dtype: f32, from: "forward.yaml:13"}
  model.layers.1.self_attn.q_proj.weight: {shape: ["heads * head", hidden], dtype: f32, from: "forward.yaml:20"}
  model.layers.1.self_attn.k_proj.weight: {shape: ["kv_heads * head", hidden], dtype: f32, from: "forward.yaml:21"}
  model.layers.1.self_attn.v_proj.weight: {shape: ["kv_heads * head", hidden], dtype: f32, from: "forward.yaml:22"}
  model.layers.1.self_attn.o_proj.weight: {shape: [hidden, "heads * head"], dtype: f32, from: "forward.yaml:23"}
  model.layers.1.post_attention_layernorm.weight: {shape: [hidden], dtype: f32, from: "forward.yaml:13"}
  model.layers.1.mlp.gate_proj.weight: {shape: [ffn, hidden], dtype: f32, from: "forward.yaml:34"}
  model.layers.1.mlp.up_proj.weight: {shape: [ffn, hidden], dtype: f32, from: "forward.yaml:35"}
  model.layers.1.mlp.down_proj.weight: {shape: [hidden, ffn], dtype: f32, from: "forward.yaml:36"}
  model.norm.weight: {shape: [hidden], dtype: f32, from: "forward.yaml:13"}
  lm_head.weight: {shape: [vocab, hidden], dtype: f32, from: "forward.yaml:8"}
ops:
  - {out: tokens, op: embedding, in: [model.embed_tokens.weight, input_ids], from: "forward.yaml:52", module: model.embed_tokens}
  - {out: model.layers.0.n1, op: rms_norm, in: [tokens, model.layers.0.input_layernorm.weight], from: "forward.yaml:15", module: model.layers.0.input_layernorm}
  - {out: model.layers.0.self_attn.q.linear, op: linear, in: [model.layers.0.n1, model.layers.0.self_attn.q_proj.weight], from: "forward.yaml:25", module: model.layers.0.self_attn}
  - {out: model.layers.0.self_attn.q.reshape, op: reshape, in: [model.layers.0.self_attn.q.linear], attrs: {shape: [batch, length, heads, head]}, from: "forward.yaml:25", module: model.layers.0.self_attn}
  - {out: model.layers.0.self_attn.q, op: transpose, in: [model.layers.0.self_attn.q.reshape], attrs: {axes: [0, 2, 1, 3]}, from: "forward.yaml:25", module: model.layers.0.self_attn}
  - {out: model.layers.0.self_attn.k.linear, op: linear, in: [model.layers.0.n1, model.layers.0.self_attn.k_proj.weight], from: "forward.yaml:26", module: model.layers.0.self_attn}
  - {out: model.layers.0.self_attn.k.reshape, op: reshape, in: [model.layers.0.self_attn.k.linear], attrs: {shape: [batch, length, kv_heads, head]}, from: "forward.yaml:26", module: model.layers.0.self_attn}
  - {out: model.layers.0.self_attn.k, op: transpose, in: [model.layers.0.self_attn.k.reshape], attrs: {axes: [0, 2, 1, 3]}, from: "forward.yaml:26", module: model.layers.0.self_attn}
  - {out: model.layers.0.self_attn.v.linear, op: linear, in: [model.layers.0.n1, model.layers.0.self_attn.v_proj.weight], from: "forward.yaml:27", module: model.layers.0.self_attn}
  - {out: model.layers.0.self_attn.v.reshape, op: reshape, in: [model.layers.0.self_attn.v.linear], attrs: {shape: [batch, length, kv_heads, head]}, from: "forward.yaml:27", module: model.layers.0.self_attn}
  - {out: model.layers.0.self_attn.v, op: transpose, in: [model.layers.0.self_attn.v.reshape], attrs: {axes: [0, 2, 1, 3]}, from: "forward.yaml:27", module: model.layers.0.self_attn}
  - {out: model.layers.0.self_attn.a.rotary, op: rotary, in: [model.layers.0.self_attn.q], attrs: {base: 500000.0}, from: "forward.yaml:28", module: model.layers.0.self_attn}
  - {out: model.layers.0.self_attn.a.rotary.1, op: rotary, in: [model.layers.0.self_attn.k], attrs: {base: 500000.0}, from: "forward.yaml:28", module: model.layers.0.self_attn}
  - {out: model.layers.0.self_attn.a, op: attention, in: [model.layers.0.self_attn.a.rotary, model.layers.0.self_attn.a.rotary.1, model.layers.0.self_attn.v], attrs: {causal: true}, from: "forward.yaml:28", module: model.layers.0.self_attn}
  - {out: model.layers.0.self_attn.y.transpose, op: transpose, in: [model.layers.0.self_attn.a], attrs: {axes: [0, 2, 1, 3]}, from: "forward.yaml:29", module: model.layers.0.self_attn}
  - {out: model.layers.0.self_attn.y.reshape, op: reshape, in: [model.layers.0.self_attn.y.transpose], attrs: {shape: [batch, length, "heads * head"]}, from: "forward.yaml:29", module: model.layers.0.self_attn}
  - {out: model.layers.0.a, op: linear, in: [model.layers.0.self_attn.y.reshape, model.layers.0.self_attn.o_proj.weight], from: "forward.yaml:29", module: model.layers.0.self_attn}
  - {out: model.layers.0.h, op: add, in: [tokens, model.layers.0.a], from: "forward.yaml:45", module: model.layers.0}
  - {out: model.layers.0.n2, op: rms_norm, in: [model.layers.0.h, model.layers.0.post_attention_layernorm.weight], from: "forward.yaml:15", module: model.layers.0.post_attention_layernorm}
  - {out: model.layers.0.mlp.y.linear, op: linear, in: [model.layers.0.n2, model.layers.0.mlp.gate_proj.weight], from: "forward.yaml:38", module: model.layers.0.mlp}
  - {out: model.layers.0.mlp.y.silu, op: silu, in: [model.layers.0.mlp.y.linear], from: "forward.yaml:38", module: model.layers.0.mlp}
  - {out: model.layers.0.mlp.y.linear.1, op: linear, in: [model.layers.0.n2, model.layers.0.mlp.up_proj.weight], from: "forward.yaml:38", module: model.layers.0.mlp}
  - {out: model.layers.0.mlp.y.multiply, op: multiply, in: [model.layers.0.mlp.y.silu, model.layers.0.mlp.y.linear.1], from: "forward.yaml:38", module: model.layers.0.mlp}
  - {out: model.layers.0.m, op: linear, in: [model.layers.0.mlp.y.multiply, model.layers.0.mlp.down_proj.weight], from: "forward.yaml:38", module: model.layers.0.mlp}
  - {out: model.layers.0.y, op: add, in: [model.layers.0.h, model.layers.0.m], from: "forward.yaml:48", module: model.layers.0}
  - {out: model.layers.1.n1, op: rms_norm, in: [model.layers.0.y, model.layers.1.input_layernorm.weight], from: "forward.yaml:15", module: model.layers.1.input_layernorm}
  - {out: model.layers.1.self_attn.q.linear, op: linear, in: [model.layers.1.n1, model.layers.1.self_attn.q_proj.weight], from: "forward.yaml:25", module: model.layers.1.self_attn}
  - {out: model.layers.1.self_attn.q.reshape, op: reshape, in: [model.layers.1.self_attn.q.linear], attrs: {shape: [batch, length, heads, head]}, from: "forward.yaml:25", module: model.layers.1.self_attn}
  - {out: model.layers.1.self_attn.q, op: transpose, in: [model.layers.1.self_attn.q.reshape], attrs: {axes: [0, 2, 1, 3]}, from: "forward.yaml:25", module: model.layers.1.self_attn}
  - {out: model.layers.1.self_attn.k.linear, op: linear, in: [model.layers.1.n1, model.layers.1.self_attn.k_proj.weight], from: "forward.yaml:26", module: model.layers.1.self_attn}
  - {out: model.layers.1.self_attn.k.reshape, op: reshape, in: [model.layers.1.self_attn.k.linear], attrs: {shape: [batch, length, kv_heads, head]}, from: "forward.yaml:26", module: model.layers.1.self_attn}
  - {out: model.layers.1.self_attn.k, op: transpose, in: [model.layers.1.self_attn.k.reshape], attrs: {axes: [0, 2, 1, 3]}, from: "forward.yaml:26", module: model.layers.1.self_attn}
  - {out: model.layers.1.self_attn.v.linear, op: linear, in: [model.layers.1.n1, model.layers.1.self_attn.v_proj.weight], from: "forward.yaml:27", module: model.layers.1.self_attn}
  - {out: model.layers.1.self_attn.v.reshape, op: reshape, in: [model.layers.1.self_attn.v.linear], attrs: {shape: [batch, length, kv_heads, head]}, from: "forward.yaml:27", module: model.layers.1.self_attn}
  - {out: model.layers.1.self_attn.v, op: transpose, in: [model.layers.1.self_attn.v.reshape], attrs: {axes: [0, 2, 1, 3]}, from: "forward.yaml:27", module: model.layers.1.self_attn}
  - {out: model.layers.1.self_attn.a.rotary, op: rotary, in: [model.layers.1.self_attn.q], attrs: {base: 500000.0}, from: "forward.yaml:28", module: model.layers.1.self_attn}
  - {out: model.layers.1.self_attn.a.rotary.1, op: rotary, in: [model.layers.1.self_attn.k], attrs: {base: 500000.0}, from: "forward.yaml:28", module: model.layers.1.self_attn}
  - {out: model.layers.1.self_attn.a, op: attention, in: [model.layers.1.self_attn.a.rotary, model.layers.1.self_attn.a.rotary.1, model.layers.1.self_attn.v], attrs: {causal: true}, from: "forward.yaml:28", module: model.layers.1.self_attn}
  - {out: model.layers.1.self_attn.y.transpose, op: transpose, in: [model.layers.1.self_attn.a], attrs: {axes: [0, 2, 1, 3]}, from: "forward.yaml:29", module: model.layers.1.self_attn}
  - {out: model.layers.1.self_attn.y.reshape, op: reshape, in: [model.layers.1.self_attn.y.transpose], attrs: {shape: [batch, length, "heads * head"]}, from: "forward.yaml:29", module: model.layers.1.self_attn}
  - {out: model.layers.1.a, op: linear, in: [model.layers.1.self_attn.y.reshape, model.layers.1.self_attn.o_proj.weight], from: "forward.yaml:29", module: model.layers.1.self_attn}
  - {out: model.layers.1.h, op: add, in: [model.layers.0.y, model.layers.1.a], from: "forward.yaml:45", module: model.layers.1}
  - {out: model.layers.1.n2, op: rms_norm, in: [model.layers.1.h, model.layers.1.post_attention_layernorm.weight], from: "forward.yaml:15", module: model.layers.1.post_attention_layernorm}
  - {out: model.layers.1.mlp.y.linear, op: linear, in: [model.layers.1.n2, model.layers.1.mlp.gate_proj.weight], from: "forward.yaml:38", module: model.layers.1.mlp}
  - {out: model.layers.1.mlp.y.silu, op: silu, in: [model.layers.1.mlp.y.linear], from: "forward.yaml:38", module: model.layers.1.mlp}
  - {out: model.layers.1.mlp.y.linear.1, op: linear, in: [model.layers.1.n2, model.layers.1.mlp.up_proj.weight], from: "forward.yaml:38", module: model.layers.1.mlp}
  - {out: model.layers.1.mlp.y.multiply, op: multiply, in: [model.layers.1.mlp.y.silu, model.layers.1.mlp.y.linear.1], from: "forward.yaml:38", module: model.layers.1.mlp}
  - {out: model.layers.1.m, op: linear, in: [model.layers.1.mlp.y.multiply, model.layers.1.mlp.down_proj.weight], from: "forward.yaml:38", module: model.layers.1.mlp}
  - {out: h, op: add, in: [model.layers.1.h, model.layers.1.m], from: "forward.yaml:48", module: model.layers.1}
  - {out: "n", op: rms_norm, in: [h, model.norm.weight], from: "forward.yaml:15", module: model.norm}
  - {out: logits, op: linear, in: ["n", lm_head.weight], from: "forward.yaml:55", module: lm_head}
  - {out: loss.slice, op: slice, in: [labels], attrs: {axis: 1, start: 1}, from: "forward.yaml:56"}
  - {out: loss.pad, op: pad, in: [loss.slice], attrs: {widths: [[0, 0], [0, 1]], value: -100}, from: "forward.yaml:56"}
  - {out: loss, op: cross_entropy, in: [logits, loss.pad], from: "forward.yaml:56"}
outputs:
  loss: {from: "forward.yaml:58"}
parallel:
  data: [dp]
  context: cp
  tensor: tp
  sequence: true
stages:
  axis: pp
  chunks: 2
train:
  loss: loss
  optimizer: {kind: adamw, lr: 0.03, eps: 0.001}
  clip_norm: 1.0
  zero: {stage: 1, axis: [dp, cp]}
  micro_batches: 2
  schedule: interleaved
  recompute: [selective]
  overlap: true
# end
