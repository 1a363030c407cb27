# nanoGPT's recipe for a CPU: a small GPT-2 on characters. Run `scripts/example-data` first, or give
# it a text of your own:
#   singax train configs/nanogpt.yaml --set data.train.path=tinyshakespeare.txt
# One --set resizes it, as in --set vars.width=256 or --set vars.depth=6.
name: nanogpt
vars:
  width: 128
  depth: 4
  heads: 4
  context: 64
  dropout: 0
data:
  train: {type: text, path: ../data/python-reference.txt, length: $context, windows: random}
  validation: 0.1  # the last tenth of the text
blocks:
  layer:
    - {name: norm1, type: layer_norm, bias: false}
    - {name: attention, type: attention, heads: $heads, causal: true, bias: false, dropout: $dropout}
    - {name: attended, type: dropout, rate: $dropout}
    - {name: mixed, type: add, from: [attended, input]}
    - {name: norm2, type: layer_norm, bias: false}
    - {name: up, type: dense, units: "${4 * width}", bias: false}
    - gelu
    - {name: down, type: dense, units: $width, bias: false}
    - {name: fed, type: dropout, rate: $dropout}
    - {type: add, from: [fed, mixed]}
net:
  - {name: embed, type: embed, vocab: $data.vocab, units: $width}
  - position_embed
  - {type: dropout, rate: $dropout}
  - {name: h, type: layer, repeat: $depth}
  - {name: norm, type: layer_norm, bias: false}
  - {name: logits, type: dense, units: $data.vocab, bias: false, params: {weight: {share: embed.weight, transpose: true}}}
  - {name: loss, type: softmax_loss}
params:
  - {ndim: 1, decay_mult: 0}
  - {ndim: 2, init: {type: gaussian, std: 0.02}}
  # The projections that add to the residual stream start smaller in a deeper net.
  - {match: ["*.output_weight", "*/down.weight"], init: {type: gaussian, std: "${0.02 / sqrt(2 * depth)}"}}
updater:
  type: adamw
  lr: 2e-3  # the one change to the recipe, which has 1e-3
  beta2: 0.99
  weight_decay: 0.1
  clip_norm: 1
  schedule: {type: cosine, warmup: 5%, final_lr: 1e-4}
train: {steps: 2000, batch_size: 12, validate_every: 250}
