# BERT-Mini, tagging each token of padded rows: post-norm blocks, and a padding mask.
name: bert
data:
  train: {type: random, shape: [128], min_length: 32, vocab: 30522, classes: 9}
blocks:
  block:
    - {name: attention, type: attention, heads: 4}
    - {name: attended, type: dropout, rate: 0.1}
    - {type: add, from: [attended, input]}
    - {name: mixed, type: layer_norm}
    - {name: up, type: dense, units: 1024}
    - gelu
    - {name: down, type: dense, units: 256}
    - {name: fed, type: dropout, rate: 0.1}
    - {type: add, from: [fed, mixed]}
    - layer_norm
net:
  - {name: embed, type: embed, vocab: 30522, units: 256, padding: 0, params: {weight: {init: {type: gaussian, std: 0.02}}}}
  - {type: position_embed, params: {weight: {init: {type: gaussian, std: 0.02}}}}
  - layer_norm
  - {type: dropout, rate: 0.1}
  - {name: blocks, type: block, repeat: 4}
  - {name: logits, type: dense, units: 9}
  - {name: loss, type: softmax_loss}
updater: {type: adamw, lr: 1e-4, weight_decay: 0.01, clip_norm: 1}
train: {epochs: 1, batch_size: 16}
