data:
  train:
    type: csv
    path: data.csv
    text: [title, review]
    label: mood
net:
- {type: pretrained, model: model, lora: 2}
- {name: logits, type: dense, units: $data.classes}
- softmax_loss
updater:
  type: sgd
  lr: 0.1
  schedule: {type: cosine, warmup: 30%}
train: {steps: 6, batch_size: 2, display_every: 3, kernels: reference}
