name: model
data:
  train: {type: declared, fields: {pixel_values: [3, 10, 19], y: []}, images: {resize: {shorter: 11, filter: bicubic, centre: floor}, mean: [0.48145466, 0.4578275, 0.40821073], std: [0.26862954, 0.26130258, 0.27577711]}}
  class_names: classes.txt
blocks:
  dinov2_block:
  - {name: attention_norm, type: layer_norm, eps: 1.0e-06}
  - {name: attention, type: attention, heads: 3, bias: true, output_bias: true, dropout: 0.0}
  - {name: attention_scale, type: scale}
  - {name: attended, type: stochastic_depth, rate: 0.1}
  - {name: mixed, type: add, from: [attended, input]}
  - {name: mlp_norm, type: layer_norm, eps: 1.0e-06}
  - {name: glu_up, type: dense, units: 24}
  - {name: glu_gate, type: dense, from: mlp_norm, units: 24}
  - {name: gated, type: silu}
  - {type: eltwise, operation: product, from: [gated, glu_up]}
  - {name: glu_down, type: dense, units: 12}
  - {name: mlp_scale, type: scale}
  - {name: fed, type: stochastic_depth, rate: 0.1}
  - {type: add, from: [fed, mixed]}
net:
- {name: image, type: permute, from: pixel_values, order: [0, 2, 3, 1]}
- {name: patches, type: conv, from: [image], filters: 12, kernel: [3, 3], stride: [3, 3]}
- {name: patch_tokens, type: reshape, shape: [-1, 12]}
- {name: class_token, type: parameter, shape: [1, 12]}
- {name: joined, type: concat, axis: 1, from: [class_token, patch_tokens]}
- {name: positions, type: position_embed_2d, from: [joined, patches], grid: [5, 5]}
- {type: dropout, rate: 0.0}
- {name: layers, type: dinov2_block, repeat: 2}
- {name: norm, type: layer_norm, eps: 1.0e-06}
- {name: first_token, type: first}
- {type: slice, from: norm, axis: 1, start: 1}
- {name: mean_patch, type: global_avg_pool}
- {type: concat, from: [first_token, mean_patch]}
- {name: logits, type: dense, units: 3}
- {name: loss, type: softmax_loss}
- {name: accuracy, type: accuracy}
updater:
  type: adamw
  lr: 5.0e-05
  weight_decay: 0.0
  clip_norm: 1.0
train:
  epochs: 3
  batch_size: 8
  init_from: weights.safetensors
origin:
  format: transformers
  models: {.: {model: /srv/format-3/photos/model, head: classification, files: {config.json: '{"model_type": "dinov2", "hidden_size": 12, "num_hidden_layers": 2, "num_attention_heads": 3, "image_size": 15, "patch_size": 3, "architectures": ["Dinov2ForImageClassification"], "id2label": {"0": "red", "1": "green", "2": "blue"}, "mlp_ratio": 3, "use_swiglu_ffn": true, "drop_path_rate": 0.1, "use_mask_token": false}', preprocessor_config.json: '{"image_processor_type": "BitImageProcessor", "size": 11, "crop_size": {"height": 10, "width": 19}}'}}}
