mesh: {pp: 2, cp: 2, tp: 2, dp: 1}
parallel: {sequence: true, data: [dp], context: cp, tensor: tp}
stages:
  axis: pp
  chunks: 2
train:
  loss: loss
  optimizer: {kind: adamw, lr: 0.03, eps: 0.001}
  clip_norm: 1.0
  zero: {stage: 1, axis: [dp, cp]}
  micro_batches: 2
  recompute: [selective]
  overlap: true
  schedule: interleaved
