# Fine-tunes an ImageNet-pretrained ResNet-18 on a folder with a subfolder of images for each class.
# `scripts/example-data` writes the images used here. Downloading the weights needs the `hub` extra.
name: resnet18
data:
  train: {type: images, path: ../data/clothes/train, size: 64, channels: 3}
  test: {type: images, path: ../data/clothes/test}
  transforms: [mirror, {type: normalise, mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}]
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
    hub: timm/resnet18.a1_in1k
    layout: torch
    map:
      layer*/shortcut: layer*.0.downsample.0
      layer*/shortcut_bn: layer*.0.downsample.1
    fresh: [fc]  # the new head is not loaded
  epochs: 4
  batch_size: 32
  display_every: 50
