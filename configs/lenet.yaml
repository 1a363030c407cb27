# Caffe's version of LeNet, on Fashion-MNIST.
name: lenet
data:
  train: {type: fashion_mnist, split: train}
  test: {type: fashion_mnist, split: test}
net:
  - {name: conv1, type: conv, filters: 20, kernel: 5}
  - {name: pool1, type: max_pool, kernel: 2}
  - {name: conv2, type: conv, filters: 50, kernel: 5}
  - {name: pool2, type: max_pool, kernel: 2}
  - {type: flatten}
  - {name: fc1, type: dense, units: 500}
  - {type: relu}
  - {name: logits, type: dense, units: 10}
  - {name: loss, type: softmax_loss, from: [logits, y]}
  - {name: accuracy, type: accuracy, from: [logits, y]}
updater: {type: sgd, lr: 0.02, momentum: 0.9, weight_decay: 5e-4, schedule: cosine}
train: {epochs: 5, batch_size: 64}
