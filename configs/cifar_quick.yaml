# Caffe's "quick" CIFAR-10 net. It reads random data of CIFAR's shape, so that `singax check` and
# `singax bench` need no download. To train on CIFAR-10, unpack its binary version in DIR and add:
#   --set 'data.train={type: cifar10, path: DIR, split: train}'
#   --set 'data.test={type: cifar10, path: DIR, split: test}'
name: cifar_quick
data:
  train: {type: random, shape: [32, 32, 3], classes: 10}
net:
  - {name: conv1, type: conv, filters: 32, kernel: 5, padding: 2}
  - {name: pool1, type: max_pool, kernel: 3, stride: 2, ceil: true}
  - {type: relu}
  - {name: conv2, type: conv, filters: 32, kernel: 5, padding: 2}
  - {type: relu}
  - {name: pool2, type: avg_pool, kernel: 3, stride: 2, ceil: true}
  - {name: conv3, type: conv, filters: 64, kernel: 5, padding: 2}
  - {type: relu}
  - {name: pool3, type: avg_pool, kernel: 3, stride: 2, ceil: true}
  - {type: flatten}
  - {name: fc1, type: dense, units: 64}
  - {name: logits, type: dense, units: 10}
  - {name: loss, type: softmax_loss, from: [logits, y]}
  - {name: accuracy, type: accuracy, from: [logits, y]}
updater: {type: sgd, lr: 0.01, momentum: 0.9, weight_decay: 4e-3, schedule: cosine}
train: {epochs: 10, batch_size: 100}
