# A small convolutional net for scikit-learn's 8x8 handwritten digits. It needs no download.
#   singax check job.yaml               validates the job and prints each layer's shape and size
#   singax train job.yaml --out FOLDER  trains; the same command resumes after a stop
name: digits

data:                                  # each example has an image, x, and a label, y
  train: {type: digits, split: train}  # or a table: {type: csv, path: rows.csv, label: kind}
  test: {type: digits, split: test}

net:                                   # a layer's input is the layer above, unless it has `from`
  - {name: conv1, type: conv, filters: 32, kernel: 3, padding: 1}
  - {type: relu}
  - {name: conv2, type: conv, filters: 64, kernel: 3, padding: 1}
  - {type: relu}
  - {type: max_pool, kernel: 2}
  - {type: flatten}
  - {name: fc1, type: dense, units: 128}
  - {type: relu}
  - {type: dropout, rate: 0.3}
  - {name: logits, type: dense, units: 10}
  - {name: loss, type: softmax_loss, from: [logits, y]}
  - {name: accuracy, type: accuracy, from: [logits, y]}

updater: {type: adamw, lr: 3e-3, weight_decay: 0.01, schedule: {type: cosine, warmup: 20}}  # the optimizer

train: {epochs: 20, batch_size: 32, seed: 0}  # any key can be overridden: --set train.epochs=5
