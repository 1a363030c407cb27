# Fine-tunes an ImageNet-pretrained ResNet-18 on a folder with a subfolder of images for each class.
# `scripts/example-data` writes the images used here. Downloading the model needs the `hub` extra.
name: resnet18
data:
  # The model supplies its channels, its way of resizing and its normalisation.
  train: {type: images, path: ../data/clothes/train, size: 64}
  test: {type: images, path: ../data/clothes/test}
  transforms: [mirror]
net:
  - {name: resnet, type: pretrained, model: timm/resnet18.a1_in1k, lr_mult: 0.15}
  - {name: fc, type: dense, units: 10}
  - {name: loss, type: softmax_loss}
  - {name: accuracy, type: accuracy}
updater: {type: adamw, lr: 0.01, weight_decay: 0.01, schedule: {type: cosine, warmup: 10%}}
train: {epochs: 4, batch_size: 32, display_every: 50}
