data:
  train: {type: jsonl, path: data.jsonl}
net:
- {type: pretrained, model: model, frozen: true, output: tokens}
- {name: logits, type: dense, units: $data.vocab}
- softmax_loss
updater: {type: sgd, lr: 0.1}
train: {steps: 6, batch_size: 2, display_every: 3, kernels: reference}
