# A small Llama on bytes: RMS norm, rotary positions, grouped-query attention, SwiGLU and no biases.
name: llama
data:
  train: {type: random, shape: [512], vocab: 256, classes: 256}
blocks:
  block:
    - rms_norm
    - {name: attention, type: attention, heads: 6, kv_heads: 2, rotary: true, causal: true, bias: false}
    - {name: mixed, type: add, from: [attention, input]}
    - {name: normed, type: rms_norm}
    - {name: gate, type: dense, units: 1024, bias: false}
    - {name: gated, type: silu}
    - {name: up, type: dense, units: 1024, bias: false, from: normed}
    - {type: eltwise, operation: product, from: [gated, up]}
    - {name: down, type: dense, units: 384, bias: false}
    - {type: add, from: [down, mixed]}
net:
  - {name: embed, type: embed, vocab: 256, units: 384, params: {weight: {init: {type: gaussian, std: 0.02}}}}
  - {name: blocks, type: block, repeat: 4}
  - rms_norm
  - {name: logits, type: dense, units: 256, bias: false}
  - {name: loss, type: softmax_loss}
updater: {type: adamw, lr: 3e-4, beta2: 0.95, weight_decay: 0.1, clip_norm: 1}
train: {epochs: 1, batch_size: 2}
