name: flowers
data:
  train: {type: csv, path: flowers.csv, label: species}
  validation: 0.25
net:
  - {name: hidden, type: dense, units: 4}
  - {type: batch_norm}
  - {type: tanh}
  - {type: dropout, rate: 0.25}
  - {name: logits, type: dense, units: 3}
  - {name: loss, type: softmax_loss, from: [logits, y]}
  - {name: accuracy, type: accuracy, from: [logits, y]}
updater: {type: sgd, lr: 0.1, momentum: 0.9, schedule: cosine, average: 0.5}
train: {steps: 12, batch_size: 4, display_every: 4, validate_every: 6, kernels: reference}
