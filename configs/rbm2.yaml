# The second RBM, with linear hidden units, trains on the output of the first. See rbm1.yaml.
extends: rbm1.yaml
name: rbm2
net:
  - {name: pixels, type: flatten}
  - {name: rbm1, type: rbm, units: 256, frozen: true}
  - {name: rbm2, type: rbm, units: 32, hidden: gaussian}
  - {name: loss, type: mse_loss, from: ["rbm2:1", rbm1]}
updater: {lr: 0.005}
train: {init_from: ../runs/rbm1}
