# No size here is a multiple of a vector's width or of a tile's.
name: odd
data:
  train: {type: random, shape: [45, 37, 5], classes: 7}
net:
  - {name: conv1, type: conv, filters: 19, kernel: 5, padding: 2}
  - relu
  - {name: pool1, type: max_pool, kernel: 3, stride: 2}
  - {name: conv2, type: conv, filters: 37, kernel: 3, padding: 1, bias: false}
  - batch_norm
  - relu
  - {name: conv3, type: conv, filters: 53, kernel: 3, stride: 2, padding: 1}
  - relu
  - {name: conv4, type: conv, filters: 71, kernel: 3}
  - relu
  - {name: pool2, type: avg_pool, kernel: 2}
  - flatten
  - {name: fc1, type: dense, units: 101}
  - relu
  - {name: logits, type: dense, units: 7}
  - {name: loss, type: softmax_loss, from: [logits, y]}
updater: {type: sgd, lr: 0.01, momentum: 0.9}
train: {epochs: 1, batch_size: 47}
