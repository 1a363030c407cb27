data:
  train: {type: images, path: data/images, masks: data/masks}
  transforms: [mirror]
net:
  - {name: logits, type: conv, filters: 2, kernel: 1}
  - {name: loss, type: softmax_loss, from: [logits, y]}
updater: {type: sgd, lr: 0.1}
train: {steps: 6, batch_size: 2, display_every: 3, kernels: reference}
