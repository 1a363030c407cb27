# Classification from a CSV file: the Wisconsin breast cancer data. Run `scripts/example-data` first.
name: table_classification
data:
  train: {type: csv, path: ../data/breast-cancer.csv, label: diagnosis, id: case}
  validation: 0.15
  test: 0.2
net:
  - {name: hidden, type: dense, units: 32}
  - relu
  - {type: dropout, rate: 0.2}
  - {name: logits, type: dense, units: 2}
  - {name: loss, type: softmax_loss, from: [logits, y]}
  - {name: accuracy, type: accuracy, from: [logits, y]}
  - {name: f1, type: f1, from: [logits, y]}
  - {name: auc, type: auc, from: [logits, y]}
updater: {type: adamw, lr: 3e-3, weight_decay: 0.1}
train: {epochs: 100, batch_size: 32, validate_every: 50, early_stopping: 5}
