data:
  train: {type: images, path: data}
net:
- {type: pretrained, model: model, frozen: true}
- {name: logits, type: dense, units: $data.classes}
- softmax_loss
updater: {type: sgd, lr: 0.1}
train: {steps: 6, batch_size: 2, display_every: 3, kernels: reference}
