# A small Llama on characters: RMS norm, rotary positions, grouped-query attention, SwiGLU and no
# biases. Muon trains the matrices of its layers, and AdamW the rest. It takes a text, and is
# resized, as nanogpt.yaml is, as in --set vars.width=256.
name: llama
vars:
  width: 128
  depth: 4
  context: 64
  heads: 4
  kv_heads: "${max(1, heads // 2)}"
  hidden: "${32 * ceil(8 / 3 * width / 32)}"
data:
  train: {type: text, path: ../data/python-reference.txt, length: $context, windows: random}
  validation: 0.1
blocks:
  layer:
    - {name: norm1, type: rms_norm}
    - {name: attention, type: attention, heads: $heads, kv_heads: $kv_heads, rotary: 10000, causal: true, bias: false}
    - {name: mixed, type: add, from: [attention, input]}
    - {name: norm2, type: rms_norm}
    - {name: gate, type: dense, units: $hidden, bias: false}
    - silu
    - {name: up, type: dense, units: $hidden, bias: false, from: norm2}
    - {name: gated, type: eltwise, operation: product, from: [silu, up]}
    - {name: down, type: dense, units: $width, bias: false}
    - {type: add, from: [down, mixed]}
net:
  - {name: embed, type: embed, vocab: $data.vocab, units: $width}
  - {name: h, type: layer, repeat: $depth}
  - {name: norm, type: rms_norm}
  - {name: logits, type: dense, units: $data.vocab, bias: false}
  - {name: loss, type: softmax_loss}
params:
  - {ndim: 1, decay_mult: 0}
  - {ndim: 2, init: {type: gaussian, std: 0.02}}
  - {match: h, ndim: 2, updater: {type: muon, lr: 0.01, weight_decay: 0.01}}
updater:
  type: adamw
  lr: 1e-3
  beta2: 0.95
  weight_decay: 0.1
  clip_norm: 1
  schedule: {type: cosine, warmup: 5%, final_lr: 1e-4}
train: {steps: 2000, batch_size: 12, validate_every: 250}
