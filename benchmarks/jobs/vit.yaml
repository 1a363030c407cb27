# The vision transformer ViT-Ti/16, at half its depth: 196 patches and a class token.
name: vit
data:
  train: {type: random, shape: [224, 224, 3], classes: 1000, rows: 256}
blocks:
  block:
    - layer_norm
    - {name: attention, type: attention, heads: 3}
    - {name: mixed, type: add, from: [attention, input]}
    - layer_norm
    - {name: up, type: dense, units: 768}
    - gelu
    - {name: down, type: dense, units: 192}
    - {type: add, from: [down, mixed]}
net:
  - {name: stem, type: conv, filters: 192, kernel: 16, stride: 16}
  - {name: patches, type: reshape, shape: [-1, 192]}
  - {name: token, type: parameter, shape: [1, 192]}
  - {type: concat, axis: 1, from: [token, patches]}
  - {type: position_embed, params: {weight: {init: {type: gaussian, std: 0.02}}}}
  - {name: blocks, type: block, repeat: 6}
  - layer_norm
  - {type: slice, axis: 1, stop: 1}
  - flatten
  - {name: logits, type: dense, units: 1000}
  - {name: loss, type: softmax_loss}
updater: {type: adamw, lr: 3e-4, weight_decay: 0.05}
train: {epochs: 1, batch_size: 8}
