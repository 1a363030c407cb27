# Single-tower AlexNet, on random data of ImageNet's shape. Its convolutions have most of the FLOPs and
# suit data parallelism; its dense layers have most of the weights and suit tensor parallelism:
#   singax plan configs/alexnet.yaml --devices 8
name: alexnet
data:
  train: {type: random, shape: [224, 224, 3], classes: 1000, rows: 128}
net:
  - {name: conv1, type: conv, filters: 64, kernel: 11, stride: 4, padding: 2}
  - relu
  - {type: max_pool, kernel: 3, stride: 2}
  - {name: conv2, type: conv, filters: 192, kernel: 5, padding: 2}
  - relu
  - {type: max_pool, kernel: 3, stride: 2}
  - {name: conv3, type: conv, filters: 384, kernel: 3, padding: 1}
  - relu
  - {name: conv4, type: conv, filters: 256, kernel: 3, padding: 1}
  - relu
  - {name: conv5, type: conv, filters: 256, kernel: 3, padding: 1}
  - relu
  - {type: max_pool, kernel: 3, stride: 2}
  - flatten
  - {name: fc6, type: dense, units: 4096}
  - relu
  - {type: dropout, rate: 0.5}
  - {name: fc7, type: dense, units: 4096}
  - relu
  - {type: dropout, rate: 0.5}
  - {name: fc8, type: dense, units: 1000}
  - {name: loss, type: softmax_loss, from: [fc8, y]}
  - {name: accuracy, type: accuracy, from: [fc8, y]}
updater: {type: sgd, lr: 0.01, momentum: 0.9, weight_decay: 5e-4}
train: {steps: 100, batch_size: 128}
