# Regression from a CSV file: the progression of diabetes. Run `scripts/example-data` first.
name: table_regression
data:
  train:
    {type: csv, path: ../data/diabetes.csv, label: progression, id: patient, categorical: [sex], standardise: [x, y]}
  validation: 0.15
  test: 0.2
net:
  - {name: hidden, type: dense, units: 32}
  - tanh
  - {name: value, type: dense, units: 1}
  - {name: loss, type: mse_loss, from: [value, y]}
  - {name: r2, type: r2, from: [value, y]}
updater: {type: adamw, lr: 3e-3, weight_decay: 0.5}
train: {epochs: 200, batch_size: 32, validate_every: 50, early_stopping: 5}
