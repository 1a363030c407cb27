# A multilayer perceptron with two hidden layers, on Fashion-MNIST.
name: mlp
data:
  train: {type: fashion_mnist, split: train}
  test: {type: fashion_mnist, split: test}
net:
  - {type: flatten}
  - {name: fc1, type: dense, units: 512}
  - {type: relu}
  - {name: fc2, type: dense, units: 256}
  - {type: relu}
  - {name: logits, type: dense, units: 10}
  - {name: loss, type: softmax_loss, from: [logits, y]}
  - {name: accuracy, type: accuracy, from: [logits, y]}
updater: {type: sgd, lr: 0.03, momentum: 0.9, schedule: cosine}
train: {epochs: 10, batch_size: 64, display_every: 500}
