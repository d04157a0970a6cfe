name: llama
dims: {batch: 4, length: 8, vocab: 16, hidden: 8, ffn: 8, heads: 4, kv_heads: 1, head: hidden / heads, layers: 2}
inputs:
  input_ids: {shape: [batch, length], dtype: i64}
  labels: {shape: [batch, length], dtype: i64}
params:
  model.embed_tokens.weight: {shape: [vocab, hidden]}
  lm_head.weight: {shape: [vocab, hidden]}

modules:
  norm:
    in: [x]
    params: {weight: {shape: [hidden]}}
    ops:
      - y = rms_norm(x, weight, eps=1e-5)
    yield: [y]
  self_attn:
    in: [x]
    params:
      q_proj.weight: {shape: [heads * head, hidden]}
      k_proj.weight: {shape: [kv_heads * head, hidden]}
      v_proj.weight: {shape: [kv_heads * head, hidden]}
      o_proj.weight: {shape: [hidden, heads * head]}
    ops:
      - q = transpose(reshape(linear(x, q_proj.weight), shape=[batch, length, heads, head]), axes=[0, 2, 1, 3])
      - k = transpose(reshape(linear(x, k_proj.weight), shape=[batch, length, kv_heads, head]), axes=[0, 2, 1, 3])
      - v = transpose(reshape(linear(x, v_proj.weight), shape=[batch, length, kv_heads, head]), axes=[0, 2, 1, 3])
      - a = attention(rotary(q, base=500000), rotary(k, base=500000), v, causal=true)
      - y = linear(reshape(transpose(a, axes=[0, 2, 1, 3]), shape=[batch, length, heads * head]), o_proj.weight)
    yield: [y]
  mlp:
    in: [x]
    params:
      gate_proj.weight: {shape: [ffn, hidden]}
      up_proj.weight: {shape: [ffn, hidden]}
      down_proj.weight: {shape: [hidden, ffn]}
    ops:
      - y = linear(multiply(silu(linear(x, gate_proj.weight)), linear(x, up_proj.weight)), down_proj.weight)
    yield: [y]
  layer:
    in: [x]
    ops:
      - n1 = use norm(x) as input_layernorm
      - a = use self_attn(n1)
      - h = add(x, a)
      - n2 = use norm(h) as post_attention_layernorm
      - m = use mlp(n2)
      - y = add(h, m)
    yield: [y]

ops:
  - tokens = embedding(model.embed_tokens.weight, input_ids) | in model.embed_tokens
  - {out: h, use: layer, as: model.layers, in: [tokens], repeat: layers}
  - {out: n, use: norm, as: model.norm, in: [h]}
  - logits = linear(n, lm_head.weight) | in lm_head
  - loss = cross_entropy(logits, pad(slice(labels, axis=1, start=1), widths=[[0, 0], [0, 1]], value=-100))
train: {loss: loss, optimizer: {kind: adamw, lr: 3e-2, eps: 1e-3}, clip_norm: 1.0}
outputs: [loss]
