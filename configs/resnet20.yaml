# ResNet-20 (He et al.), on random data of CIFAR's shape. cifar_quick.yaml shows how to use CIFAR-10.
name: resnet20
data:
  train: {type: random, shape: [32, 32, 3], classes: 10}
blocks:
  conv_bn:
    args: {filters: , kernel: 3, stride: 1}
    layers: [{type: conv, filters: $filters, kernel: $kernel, stride: $stride, padding: same, bias: false}, batch_norm]
  basic:
    args: {filters: , stride: 1, shortcut: input}
    layers:
      - {name: a, type: conv_bn, filters: $filters, stride: $stride}
      - relu
      - {name: b, type: conv_bn, filters: $filters}
      - {type: add, from: [b, $shortcut]}
      - relu
  stage:
    args: [filters]
    layers:
      - {name: shortcut, type: conv_bn, filters: $filters, kernel: 1, stride: 2}
      - {name: down, type: basic, from: input, filters: $filters, stride: 2, shortcut: shortcut}
      - {name: same, type: basic, filters: $filters, repeat: 2}
net:
  - {name: stem, type: conv_bn, filters: 16}
  - relu
  - {name: stage1, type: basic, filters: 16, repeat: 3}
  - {name: stage2, type: stage, filters: 32}
  - {name: stage3, type: stage, filters: 64}
  - global_avg_pool
  - {name: logits, type: dense, units: 10}
  - {name: loss, type: softmax_loss, from: [logits, y]}
  - {name: accuracy, type: accuracy, from: [logits, y]}
updater: {type: sgd, lr: 0.1, momentum: 0.9, weight_decay: 1e-4, schedule: cosine}
train: {epochs: 10, batch_size: 64}
