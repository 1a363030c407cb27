data:
  train: {type: images, path: data/images, masks: data/masks, mask_threshold: 128}
net:
- {name: logits, type: conv, filters: 2, kernel: 1}
- dice_loss
updater: {type: sgd, lr: 0.1}
train: {steps: 6, batch_size: 4, display_every: 3, kernels: reference}
