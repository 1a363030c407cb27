# ConvNeXt-Femto: 7x7 depthwise convs, layer norm, GELU and layer scale, without stochastic depth.
name: convnext
data:
  train: {type: random, shape: [224, 224, 3], classes: 1000, rows: 256}
blocks:
  block:
    args: [width, hidden]
    layers:
      - {name: depthwise, type: conv, filters: $width, groups: $width, kernel: 7, padding: 3}
      - {type: layer_norm, eps: 1e-6}
      - {name: up, type: dense, units: $hidden}
      - gelu
      - {name: down, type: dense, units: $width}
      - {name: scaled, type: scale, params: {scale: {init: {type: constant, value: 1e-6}}}}
      - {type: add, from: [scaled, input]}
  stage:
    args: [width, hidden, depth]
    layers:
      - {type: layer_norm, eps: 1e-6}
      - {name: downsample, type: conv, filters: $width, kernel: 2, stride: 2}
      - {name: blocks, type: block, width: $width, hidden: $hidden, repeat: $depth}
net:
  - {name: stem, type: conv, filters: 48, kernel: 4, stride: 4}
  - {type: layer_norm, eps: 1e-6}
  - {name: stage1, type: block, width: 48, hidden: 192, repeat: 2}
  - {name: stage2, type: stage, width: 96, hidden: 384, depth: 2}
  - {name: stage3, type: stage, width: 192, hidden: 768, depth: 6}
  - {name: stage4, type: stage, width: 384, hidden: 1536, depth: 2}
  - global_avg_pool
  - {type: layer_norm, eps: 1e-6}
  - {name: logits, type: dense, units: 1000}
  - {name: loss, type: softmax_loss}
updater: {type: adamw, lr: 3e-4, weight_decay: 0.05}
train: {epochs: 1, batch_size: 4}
