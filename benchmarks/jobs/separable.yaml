# Depthwise-separable convolutions with batch norm, as in MobileNet.
name: separable
data:
  train: {type: random, shape: [64, 64, 3], classes: 10}
blocks:
  separable:
    args: {channels: , filters: , stride: 1}
    layers:
      - {type: conv, filters: $channels, groups: $channels, kernel: 3, stride: $stride, padding: 1, bias: false}
      - batch_norm
      - relu
      - {type: conv, filters: $filters, kernel: 1, bias: false}
      - batch_norm
      - relu
net:
  - {name: stem, type: conv, filters: 32, kernel: 3, stride: 2, padding: 1, bias: false}
  - batch_norm
  - relu
  - {name: block1, type: separable, channels: 32, filters: 64}
  - {name: block2, type: separable, channels: 64, filters: 128, stride: 2}
  - {name: block3, type: separable, channels: 128, filters: 128}
  - {name: block4, type: separable, channels: 128, filters: 256, stride: 2}
  - {name: block5, type: separable, channels: 256, filters: 256}
  - global_avg_pool
  - {name: logits, type: dense, units: 10}
  - {name: loss, type: softmax_loss, from: [logits, y]}
updater: {type: sgd, lr: 0.01, momentum: 0.9}
train: {epochs: 1, batch_size: 32}
