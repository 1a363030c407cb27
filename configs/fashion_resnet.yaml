# A residual net on Fashion-MNIST, with augmentation. The test set is evaluated only at the end.
name: fashion_resnet
data:
  train: {type: fashion_mnist, split: train}
  test: {type: fashion_mnist, split: test}
  transforms: [normalise, {type: random_crop, padding: 1}, mirror]
blocks:
  unit:
    args: [filters]
    layers: [{type: conv, filters: $filters, kernel: 3, padding: 1, bias: false}, batch_norm, relu]
  stage:
    args: [filters]
    layers:
      - {name: widen, type: unit, filters: $filters}
      - {name: pool, type: max_pool, kernel: 2}
      - {name: residual, type: unit, filters: $filters, repeat: 2}
      - {type: add, from: [residual, pool]}
net:
  - {name: stage1, type: stage, filters: 48}
  - {name: stage2, type: stage, filters: 128}
  - {name: head, type: unit, filters: 128}
  - global_avg_pool
  - {name: logits, type: dense, units: 10}
  - {name: loss, type: softmax_loss, from: [logits, y], label_smoothing: 0.1}
  - {name: accuracy, type: accuracy, from: [logits, y]}
updater: {type: sgd, lr: 0.08, momentum: 0.9, nesterov: true, weight_decay: 5e-4, schedule: {type: linear, warmup: 2000}}
train: {epochs: 20, batch_size: 64, display_every: 937}
