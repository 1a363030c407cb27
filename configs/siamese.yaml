# A Siamese net: two towers with shared weights embed Fashion-MNIST images near others of their class.
#   singax predict RUN images.npy --layer left --output embeddings.csv
name: siamese
data:
  train: {type: pairs, source: {type: fashion_mnist, split: train}}
  test: {type: pairs, source: {type: fashion_mnist, split: test}}
blocks:
  tower:
    - {name: conv1, type: conv, filters: 16, kernel: 5}
    - {type: max_pool, kernel: 2}
    - {name: conv2, type: conv, filters: 32, kernel: 5}
    - {type: max_pool, kernel: 2}
    - flatten
    - {name: fc, type: dense, units: 128}
    - relu
    - {name: embedding, type: dense, units: 8}
net:
  - {name: left, type: tower, from: x}
  - {name: right, type: tower, from: x2, share: left}
  - {name: loss, type: contrastive_loss, from: [left, right, y]}
  # A pair's score is minus its squared distance. The AUC measures how well that finds matching pairs.
  - {name: apart, type: eltwise, from: [left, right], coefficients: [1, -1]}
  - {type: reduction, operation: square_sum, keep_dims: true}
  - {name: nearness, type: power, scale: -1}
  - {name: auc, type: auc, from: [nearness, y]}
updater: {type: adam, lr: 2e-3, schedule: cosine}
train: {epochs: 2, batch_size: 64, display_every: 500}
