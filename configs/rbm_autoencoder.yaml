# The two RBMs of rbm1.yaml and rbm2.yaml, unrolled into an autoencoder and fine-tuned.
name: rbm_autoencoder
data:
  train: {type: fashion_mnist, split: train}
  test: {type: fashion_mnist, split: test}
net:
  - {name: pixels, type: flatten}
  - {name: rbm1, type: dense, units: 256}
  - sigmoid
  - {name: rbm2, type: dense, units: 32}
  - {name: decode2, type: dense, units: 256}
  - sigmoid
  - {name: decode1, type: dense, units: 784}
  - {name: rebuilt, type: sigmoid}
  - {name: loss, type: mse_loss, from: [rebuilt, pixels]}
updater: {type: adam, lr: 2e-3, schedule: cosine}
train:
  init_from:
    path: ../runs/rbm2
    map:
      decode*.weight: {name: rbm*.weight, transpose: true}
      decode*.bias: rbm*.visible_bias
  epochs: 10
  batch_size: 128
  display_every: 468
  test_first: 0  # also test before fine-tuning
