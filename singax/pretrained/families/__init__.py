"""The model families, by the ``model_type`` of their ``config.json``.

To add one:

1. Write a subclass of `Family` in a file here, and list it below. `gpt2` is a short example.
2. Read the model's source in Transformers, and give each setting that affects the result a field.
   Refuse the values that the layers cannot follow, with a ``Literal`` or a validator.
3. Add small models with unusual settings to ``tests/pretrained/cases.py``, and record
   Transformers' answers with ``scripts/compare-transformers --record``.
"""

from singax.pretrained.families.bert import Bert, Roberta
from singax.pretrained.families.dinov2 import Dinov2
from singax.pretrained.families.distilbert import DistilBert
from singax.pretrained.families.gpt2 import Gpt2
from singax.pretrained.families.llama import Llama, Qwen2
from singax.pretrained.families.resnet import ResNet
from singax.pretrained.families.vit import Vit
from singax.pretrained.family import Family

FAMILIES: dict[str, type[Family]] = {
    "bert": Bert,
    "dinov2": Dinov2,
    "distilbert": DistilBert,
    "gpt2": Gpt2,
    "llama": Llama,
    "qwen2": Qwen2,
    "roberta": Roberta,
    "timm_wrapper": ResNet,
    "vit": Vit,
}
