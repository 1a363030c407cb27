# A small convolutional net with batch norm on Fashion-MNIST. The test set is evaluated only at the end.
name: fashion_cnn
data:
  train: {type: fashion_mnist, split: train}
  test: {type: fashion_mnist, split: test}
blocks:
  stage:
    args: [filters]
    layers:
      - {type: conv, filters: $filters, kernel: 3, padding: 1, bias: false}
      - {type: batch_norm}
      - {type: relu}
      - {type: max_pool, kernel: 2}
net:
  - {name: stage1, type: stage, filters: 32}
  - {name: stage2, type: stage, filters: 64}
  - {type: flatten}
  - {name: fc1, type: dense, units: 128}
  - {type: batch_norm}
  - {type: relu}
  - {type: dropout, rate: 0.3}
  - {name: logits, type: dense, units: 10}
  - {name: loss, type: softmax_loss, from: [logits, y], label_smoothing: 0.05}
  - {name: accuracy, type: accuracy, from: [logits, y]}
updater:
  {type: sgd, lr: 0.05, momentum: 0.9, nesterov: true, weight_decay: 5e-4, schedule: {type: cosine, warmup: 200}}
train: {epochs: 6, batch_size: 64, display_every: 500}
