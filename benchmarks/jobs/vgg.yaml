# Pairs of 3x3 convolutions between poolings, as in VGG, without batch norm.
name: vgg
data:
  train: {type: random, shape: [32, 32, 3], classes: 10}
blocks:
  stage:
    args: [filters]
    layers:
      - {type: conv, filters: $filters, kernel: 3, padding: 1}
      - relu
      - {type: conv, filters: $filters, kernel: 3, padding: 1}
      - relu
      - {type: max_pool, kernel: 2}
net:
  - {name: stage1, type: stage, filters: 32}
  - {name: stage2, type: stage, filters: 64}
  - {name: stage3, type: stage, filters: 128}
  - flatten
  - {name: fc1, type: dense, units: 256}
  - relu
  - {name: logits, type: dense, units: 10}
  - {name: loss, type: softmax_loss, from: [logits, y]}
updater: {type: sgd, lr: 0.01, momentum: 0.9}
train: {epochs: 1, batch_size: 32}
