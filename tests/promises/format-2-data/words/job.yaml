data:
  train: {type: text, path: data.txt, unit: word, length: 4}
net:
  - {type: embed, vocab: 12, units: 2}
  - {name: logits, type: dense, units: 12}
  - {name: loss, type: softmax_loss, from: [logits, y]}
updater: {type: sgd, lr: 0.1}
train: {steps: 6, batch_size: 2, display_every: 3, kernels: reference}
