# A U-Net with group norm and SiLU, as in diffusion models. It learns to reproduce its input.
name: unet
data:
  train: {type: random, shape: [64, 64, 3], rows: 256}
blocks:
  convs:
    args: [filters]
    layers:
      - {type: conv, filters: $filters, kernel: 3, padding: 1}
      - {type: group_norm, groups: 8}
      - silu
      - {type: conv, filters: $filters, kernel: 3, padding: 1}
      - {type: group_norm, groups: 8}
      - silu
  down:
    args: [filters]
    layers:
      - {type: max_pool, kernel: 2}
      - {type: convs, filters: $filters}
  up:
    args: [filters, skip]
    layers:
      - {name: larger, type: conv_transpose, filters: $filters, kernel: 2, stride: 2}
      - {type: concat, from: [larger, $skip]}
      - {type: convs, filters: $filters}
net:
  - {name: level1, type: convs, filters: 32}
  - {name: level2, type: down, filters: 64}
  - {name: level3, type: down, filters: 128}
  - {name: bottom, type: down, filters: 256}
  - {name: up3, type: up, filters: 128, skip: level3}
  - {name: up2, type: up, filters: 64, skip: level2}
  - {name: up1, type: up, filters: 32, skip: level1}
  - {name: image, type: conv, filters: 3, kernel: 1}
  - {name: loss, type: mse_loss, from: [image, x]}
updater: {type: adamw, lr: 3e-4, weight_decay: 0.01}
train: {epochs: 1, batch_size: 8}
