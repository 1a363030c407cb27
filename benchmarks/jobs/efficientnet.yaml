# EfficientNet-B0: inverted residuals with SiLU and squeeze-and-excitation, without stochastic depth.
name: efficientnet
data:
  train: {type: random, shape: [224, 224, 3], classes: 1000, rows: 256}
blocks:
  conv_bn:
    args: {filters: , kernel: 1, stride: 1, padding: 0, groups: 1}
    layers:
      - {type: conv, filters: $filters, kernel: $kernel, stride: $stride, padding: $padding, groups: $groups, bias: false}
      - batch_norm
  separable:
    args: [wide, squeezed, filters, kernel, padding, stride]
    layers:
      - {name: depthwise, type: conv_bn, filters: $wide, groups: $wide, kernel: $kernel, stride: $stride, padding: $padding}
      - {name: mixed, type: silu}
      - global_avg_pool
      - {name: squeeze, type: dense, units: $squeezed}
      - silu
      - {name: excite, type: dense, units: $wide}
      - {name: gate, type: sigmoid}
      - {type: scale, from: [mixed, gate]}
      - {name: project, type: conv_bn, filters: $filters}
  inverted:
    args: {wide: , squeezed: , filters: , kernel: 3, padding: 1, stride: 1}
    layers:
      - {name: expand, type: conv_bn, filters: $wide}
      - silu
      - {type: separable, wide: $wide, squeezed: $squeezed, filters: $filters, kernel: $kernel, padding: $padding, stride: $stride}
  residual:
    args: {wide: , squeezed: , filters: , kernel: 3, padding: 1}
    layers:
      - {name: body, type: inverted, wide: $wide, squeezed: $squeezed, filters: $filters, kernel: $kernel, padding: $padding}
      - {type: add, from: [body, input]}
net:
  - {name: stem, type: conv_bn, filters: 32, kernel: 3, stride: 2, padding: 1}
  - silu
  - {name: first1, type: separable, wide: 32, squeezed: 8, filters: 16, kernel: 3, padding: 1, stride: 1}
  - {name: first2, type: inverted, wide: 96, squeezed: 4, filters: 24, stride: 2}
  - {name: same2, type: residual, wide: 144, squeezed: 6, filters: 24}
  - {name: first3, type: inverted, wide: 144, squeezed: 6, filters: 40, kernel: 5, padding: 2, stride: 2}
  - {name: same3, type: residual, wide: 240, squeezed: 10, filters: 40, kernel: 5, padding: 2}
  - {name: first4, type: inverted, wide: 240, squeezed: 10, filters: 80, stride: 2}
  - {name: same4, type: residual, wide: 480, squeezed: 20, filters: 80, repeat: 2}
  - {name: first5, type: inverted, wide: 480, squeezed: 20, filters: 112, kernel: 5, padding: 2}
  - {name: same5, type: residual, wide: 672, squeezed: 28, filters: 112, kernel: 5, padding: 2, repeat: 2}
  - {name: first6, type: inverted, wide: 672, squeezed: 28, filters: 192, kernel: 5, padding: 2, stride: 2}
  - {name: same6, type: residual, wide: 1152, squeezed: 48, filters: 192, kernel: 5, padding: 2, repeat: 3}
  - {name: first7, type: inverted, wide: 1152, squeezed: 48, filters: 320}
  - {name: head, type: conv_bn, filters: 1280}
  - silu
  - global_avg_pool
  - {type: dropout, rate: 0.2}
  - {name: logits, type: dense, units: 1000}
  - {name: loss, type: softmax_loss}
updater: {type: sgd, lr: 0.01, momentum: 0.9}
train: {epochs: 1, batch_size: 8}
