# An autoencoder that compresses each Fashion-MNIST image to 32 numbers. To get those codes:
#   singax predict RUN images.npy --layer code --output codes.csv
name: autoencoder
data:
  train: {type: fashion_mnist, split: train}
  test: {type: fashion_mnist, split: test}
net:
  - {name: pixels, type: flatten}
  - {name: encode, type: dense, units: 256}
  - relu
  - {name: code, type: dense, units: 32}
  - {name: decode, type: dense, units: 256}
  - relu
  - {name: logits, type: dense, units: 784}
  - {name: rebuilt, type: sigmoid}
  - {name: loss, type: mse_loss, from: [rebuilt, pixels]}
updater: {type: adam, lr: 2e-3, schedule: cosine}
train: {epochs: 10, batch_size: 128, display_every: 468}
