# ResNet-18 written out, with a map from torchvision's names.
data:
  train: {type: random, shape: [64, 64, 3], classes: 10}
blocks:
  basic:
    args: {filters: , stride: 1, shortcut: input}
    layers:
      - {name: conv1, type: conv, filters: $filters, kernel: 3, stride: $stride, padding: 1, bias: false}
      - {name: bn1, type: batch_norm}
      - relu
      - {name: conv2, type: conv, filters: $filters, kernel: 3, padding: 1, bias: false}
      - {name: bn2, type: batch_norm}
      - {type: add, from: [bn2, $shortcut]}
      - relu
  stage:
    args: [filters]
    layers:
      - {name: shortcut, type: conv, filters: $filters, kernel: 1, stride: 2, bias: false}
      - {name: shortcut_bn, type: batch_norm}
      - {name: "0", type: basic, from: input, filters: $filters, stride: 2, shortcut: shortcut_bn}
      - {name: "1", type: basic, filters: $filters}
net:
  - {name: conv1, type: conv, filters: 64, kernel: 7, stride: 2, padding: 3, bias: false, frozen: true}
  - {name: bn1, type: batch_norm, frozen: true}
  - relu
  - {type: max_pool, kernel: 3, stride: 2, padding: 1}
  - {name: layer1, type: basic, filters: 64, repeat: 2, frozen: true}
  - {name: layer2, type: stage, filters: 128, frozen: true}
  - {name: layer3, type: stage, filters: 256}
  - {name: layer4, type: stage, filters: 512}
  - global_avg_pool
  - {name: fc, type: dense, units: 10}
  - {name: loss, type: softmax_loss, from: [fc, y]}
  - {name: accuracy, type: accuracy, from: [fc, y]}
updater: {type: adamw, lr: 1e-3, weight_decay: 0.05, schedule: {type: cosine, warmup: 20}}
train:
  init_from:
    path: random.safetensors
    layout: torch
    map:
      layer*/shortcut: layer*.0.downsample.0
      layer*/shortcut_bn: layer*.0.downsample.1
  epochs: 4
