name: flowers
data:
  train: {type: csv, path: /srv/flowers/flowers.csv, label: [species]}
  validation: {fraction: 0.25}
net:
- {name: hidden, type: dense, units: 4}
- {name: batch_norm, type: batch_norm}
- {name: tanh, type: tanh}
- {name: dropout, type: dropout, rate: 0.25}
- {name: logits, type: dense, units: 3}
- {name: loss, type: softmax_loss, from: [logits, y]}
- {name: accuracy, type: accuracy, from: [logits, y]}
updater:
  type: sgd
  lr: 0.1
  schedule: {type: cosine}
  average: 0.5
  momentum: 0.9
train:
  steps: 12
  batch_size: 4
  display_every: 4
  validate_every: 6
  kernels: reference
  init_from: weights.safetensors
