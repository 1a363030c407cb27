# The first of two restricted Boltzmann machines, trained in turn and fine-tuned as an autoencoder:
#   singax train configs/rbm1.yaml --out runs/rbm1
#   singax train configs/rbm2.yaml --out runs/rbm2
#   singax train configs/rbm_autoencoder.yaml
name: rbm1
data:
  train: {type: fashion_mnist, split: train}
  test: {type: fashion_mnist, split: test}
net:
  - {name: pixels, type: flatten}
  - {name: rbm1, type: rbm, units: 256}
  - {name: loss, type: mse_loss, from: ["rbm1:1", pixels]}  # reported, but cd does not minimise it
updater: {type: sgd, lr: 0.03, momentum: 0.8, weight_decay: 2e-4, schedule: cosine}
train: {algorithm: {type: cd, k: 1}, epochs: 5, batch_size: 100, display_every: 600}
