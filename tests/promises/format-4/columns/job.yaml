data:
  train:
    type: csv
    path: data.csv
    label: kind
    columns: {kind: category, paid: number, member: boolean, size: category, zip: category,
      day: date, at: time, note: text}
  validation: 0.25
net:
- {type: piecewise_embed, from: x, units: 1, bins: 4}
- {name: a, type: flatten}
- {type: embed, from: categories, vocab: $data.categories, units: 2}
- {name: b, type: flatten}
- {type: embed, from: words, vocab: $data.words, units: 2, padding: -1}
- {name: c, type: reduction, axis: 1}
- type: concat
  from: [x, flags, a, b, c]
- {name: logits, type: dense, units: 2}
- softmax_loss
updater: {type: sgd, lr: 0.1}
train: {steps: 6, batch_size: 4, display_every: 3, validate_every: 3, kernels: reference}
predict: {calibrate: true, threshold: f1}
