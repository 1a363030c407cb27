data:
  train:
    type: csv
    path: data.csv
    label: p
    columns: {a: number, p: boolean}
  validation: 0.25
net:
- {name: logits, type: dense, units: 2}
- softmax_loss
updater: {type: sgd, lr: 0.1}
train: {steps: 6, batch_size: 4, display_every: 3, validate_every: 3, kernels: reference}
predict: {calibrate: true}
