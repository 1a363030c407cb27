# The net of examples/mnist_cnn.py, as one would write it in a job file.
name: mnist_cnn
data:
  train: {type: fashion_mnist, split: train}
net:
  - {name: conv1, type: conv, filters: 32, kernel: 3, padding: 1}
  - {type: relu}
  - {name: conv2, type: conv, filters: 32, kernel: 3, padding: 1}
  - {type: relu}
  - {type: max_pool, kernel: 2}
  - {type: flatten}
  - {name: logits, type: dense, units: 10}
  - {name: loss, type: softmax_loss, from: [logits, y]}
train: {epochs: 2, batch_size: 100}
