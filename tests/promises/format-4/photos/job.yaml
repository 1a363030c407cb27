data:
  train:
    type: csv
    path: data.csv
    label: tags
    columns:
      tags: labels
      photo: {type: image, size: 4}
  validation: 0.25
net:
- {type: flatten, from: image}
- {name: logits, type: dense, units: 3}
- sigmoid_loss
updater: {type: sgd, lr: 0.1}
train: {steps: 6, batch_size: 4, display_every: 3, validate_every: 3, kernels: reference}
