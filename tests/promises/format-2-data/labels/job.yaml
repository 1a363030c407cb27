data:
  train: {type: csv, path: data.csv, label: [red, round]}
net:
  - {name: logits, type: dense, units: 2}
  - {name: loss, type: sigmoid_loss, from: [logits, y]}
  - {type: f1, from: [logits, y]}
updater: {type: sgd, lr: 0.1}
train: {steps: 6, batch_size: 2, display_every: 3, kernels: reference}
