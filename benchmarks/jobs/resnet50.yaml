# The ImageNet ResNet-50, with the stride on each block's 3x3 convolution as torchvision has it.
name: resnet50
data:
  train: {type: random, shape: [224, 224, 3], classes: 1000, rows: 256}
blocks:
  conv_bn:
    args: {filters: , kernel: 1, stride: 1, padding: 0}
    layers:
      - {type: conv, filters: $filters, kernel: $kernel, stride: $stride, padding: $padding, bias: false}
      - batch_norm
  bottleneck:
    args: {narrow: , wide: , stride: 1, shortcut: input}
    layers:
      - {name: reduce, type: conv_bn, filters: $narrow}
      - relu
      - {name: mix, type: conv_bn, filters: $narrow, kernel: 3, stride: $stride, padding: 1}
      - relu
      - {name: expand, type: conv_bn, filters: $wide}
      - {type: add, from: [expand, $shortcut]}
      - relu
  stage:
    args: {narrow: , wide: , more: , stride: 2}
    layers:
      - {name: shortcut, type: conv_bn, filters: $wide, stride: $stride}
      - {name: first, type: bottleneck, from: input, narrow: $narrow, wide: $wide, stride: $stride, shortcut: shortcut}
      - {name: same, type: bottleneck, narrow: $narrow, wide: $wide, repeat: $more}
net:
  - {name: stem, type: conv_bn, filters: 64, kernel: 7, stride: 2, padding: 3}
  - relu
  - {type: max_pool, kernel: 3, stride: 2, padding: 1}
  - {name: stage1, type: stage, narrow: 64, wide: 256, more: 2, stride: 1}
  - {name: stage2, type: stage, narrow: 128, wide: 512, more: 3}
  - {name: stage3, type: stage, narrow: 256, wide: 1024, more: 5}
  - {name: stage4, type: stage, narrow: 512, wide: 2048, more: 2}
  - global_avg_pool
  - {name: logits, type: dense, units: 1000}
  - {name: loss, type: softmax_loss, from: [logits, y]}
updater: {type: sgd, lr: 0.01, momentum: 0.9}
train: {epochs: 1, batch_size: 4}
