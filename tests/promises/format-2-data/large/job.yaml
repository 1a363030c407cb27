data:
  train: {type: npz, path: data.npz}
  transforms: [normalise]
net:
  - {name: logits, type: dense, units: 2}
  - {name: loss, type: softmax_loss, from: [logits, y]}
updater: {type: sgd, lr: 0.1}
train: {steps: 6, batch_size: 2, display_every: 3, kernels: reference}
