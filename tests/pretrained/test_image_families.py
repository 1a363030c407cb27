"""ViT, DINOv2 and timm's ResNets against their libraries' stored answers."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from pretrained import image_cases as cases
from small_jobs import cli, refusal, slow, write

import singax
from singax.inference.model_conversion import convert_model
from singax.pretrained.hub import Repository
from singax.pretrained.model import Model

QUICK = ("vit", "dinov2", "resnet")
EVERY_CASE = [case if case in QUICK else slow(case) for case in cases.CASES]


def converted(folder, **options):
    convert_model(str(folder), Path("converted"), **options)
    return singax.load("converted")


def read(case, **changes):
    return Model.read(Repository(cases.write_model(case, arrays={}, **changes)))


def assert_same(ours, theirs):
    assert ours.keys() == theirs.keys()
    assert max(cases.error(ours[name], theirs[name]) for name in theirs) < 1e-5


@pytest.mark.parametrize("case", EVERY_CASE)
def test_arrays_and_image_files_give_the_librarys_outputs(case):
    run, theirs = converted(cases.write_model(case)), cases.answers(case)
    cases.write_images("photos")
    assert_same(run.predict({"pixel_values": theirs.pop("pixel_values")}), theirs)
    assert_same(run.predict("photos"), theirs)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["dinov2", "resnext"])
def test_onnx_runtime_gives_the_librarys_logits(case):
    converted(cases.write_model(case)).export("model.onnx")
    theirs = cases.answers(case)
    session = onnxruntime.InferenceSession("model.onnx")
    (logits,) = session.run(["logits"], {"pixel_values": theirs["pixel_values"]})
    assert cases.error(logits, theirs["logits"]) < 1e-5


@pytest.mark.parametrize("case", ["vit", "dinov2"])
def test_the_names_of_a_transformers_5_state_dict_load_too(case):
    renames = {"attention.output.dense": "attention.o_proj", "weights_out": "down_proj"}
    renames |= {f"attention.{name}": f"{name[0]}_proj" for name in ("query", "key", "value")}
    if case == "vit":
        renames |= {"encoder.layer": "layers", "intermediate.dense": "mlp.fc1"}
        renames["output.dense"] = "mlp.fc2"
    arrays = {}
    for name, array in cases.weights(case).items():
        for old, new in renames.items():
            name = name.replace(old, new)
        parts = ["gate_proj", "up_proj"] if "weights_in" in name else [""]
        for part, piece in zip(parts, np.split(array, len(parts)), strict=True):
            arrays[name.replace("weights_in", part)] = piece
    convert_model(str(cases.write_model(case, "new", arrays)), Path("a"))
    convert_model(str(cases.write_model(case, "old")), Path("b"))
    new, old = (Path(folder, "weights.safetensors").read_bytes() for folder in "ab")
    assert new == old


@pytest.mark.slow
def test_convert_takes_another_size_and_the_names_of_the_classes():
    flags = ["--size", "24", "--classes", write("names.txt", "ant\nbee\nwasp\n")]
    assert cli("convert", cases.write_model("resnet"), "--out", "c", *flags).exit_code == 0
    source = singax.load_job("c").data.train
    assert (source.fields["pixel_values"], source.images.resize.shorter) == ((3, 24, 24), 28)
    cases.write_images("photos")
    assert cli("predict", "c", "photos", "--output", "found.csv").exit_code == 0
    assert "wasp" in Path("found.csv").read_text().splitlines()[0]


@pytest.mark.parametrize(
    ("case", "changes", "expected"),
    [
        ("vit", {"hidden_act": "quick_gelu"}, 'hidden_act: "quick_gelu" is not supported'),
        ("vit", {"patch_size": 9}, "patch_size is larger than image_size"),
        ("vit", {"architectures": ["ViTForMaskedImageModeling"]}, 'Modeling" is not supported'),
        ("vit", {"processor": {"do_pad": True}}, "do_pad: true is not supported"),
        ("vit", {"processor": {"do_resize": False}}, "do_resize: false is not supported"),
        ("vit", {"processor": {"resample": 7}}, "resample: 7 is not supported"),
        ("vit", {"processor": {"image_mean": [0, 1]}}, "image_mean has 2 numbers"),
        ("vit", {"processor": {"size": {"height": 8}}}, "size needs a height and a width"),
        ("vit", {"processor": {"image_processor_type": "Other"}}, '"Other" is not supported'),
        ("dinov2", {"image_size": [15, 6]}, "image_size: a grid of patches that is not square"),
        ("dinov2", {"processor": {"do_center_crop": False}}, "do_center_crop: false is not"),
        ("dinov2", {"processor": {"size": {"longest_edge": 9}}}, "size.longest_edge: 9 is not"),
        ("resnet", {"architecture": "seresnet50"}, 'architecture: "seresnet50" is not supported'),
        ("resnet", {"model_args": {"aa_layer": "blur"}}, 'model_args.aa_layer: "blur" is not'),
        ("resnet", {"model_args": {"output_stride": 8}}, "model_args.output_stride: 8 is not"),
        ("resnet", {"global_pool": "avgmax"}, 'global_pool: "avgmax" is not supported'),
        ("resnet", {"pretrained_cfg": {"crop_mode": "border"}}, 'crop_mode: "border" is not'),
        ("resnet", {"pretrained_cfg": {"input_size": [3, 8, 9]}}, "input_size that is not square"),
        ("resnet", {"num_classes": 2}, "label_names has 3 names for 2 classes"),
    ],
)
def test_a_setting_that_is_not_supported_is_refused_by_name(case, changes, expected):
    message = refusal(lambda: read(case, **changes).preprocessing)
    assert expected in message
    assert "config.json:" in message


def test_weights_of_a_deeper_resnet_are_refused():
    arguments = cases.CASES["resnet"][0]["model_args"] | {"layers": [1, 1, 1, 1]}
    assert "layer2.1." in refusal(converted, cases.write_model("resnet", model_args=arguments))


def test_an_older_timm_config_has_its_keys_at_the_top():
    old = {"architecture": "resnet18", "input_size": [3, 160, 160], "crop_pct": 0.95}
    text = json.dumps(old | {"num_classes": 2, "labels": ["no", "yes"]})
    model = Model.from_texts({"config.json": text}, "classification")
    assert (model.class_names, model.preprocessing.resized) == (["no", "yes"], 168)


def test_a_model_without_a_processor_gets_its_familys_usual_one_and_says_so(caplog):
    caplog.set_level("INFO", "singax")
    model = Model.from_texts({"config.json": json.dumps(cases.CASES["dinov2"][0])}, "base")
    assert (model.preprocessing.size, model.preprocessing.mean[0]) == ((15, 15), 0.485)
    assert "has no preprocessor_config.json" in caplog.text
