"""Image models against Transformers and timm: converted, in ONNX, and exported again."""

import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image
from pretrained import image_cases as cases
from safetensors.numpy import load_file

from compare_transformers import Result

MODELS = [
    "google/vit-base-patch16-224",
    "facebook/dinov2-small",
    "timm/resnet18.a1_in1k",
    "timm/resnet50.a1_in1k",
]


def answers(name, paths):
    """The ``pixel_values`` and the outputs that a model's own library gives for image files."""
    images = [transformers.image_utils.load_image(str(path)) for path in paths]
    config = json.loads(Path(transformers.utils.cached_file(name, "config.json")).read_text())
    with torch.no_grad():
        found = (by_timm if "architecture" in config else by_transformers)(name, images)
    return {key: value.numpy() for key, value in found.items()}


def by_transformers(name, images):
    config = transformers.AutoConfig.from_pretrained(name)
    kind = getattr(transformers, config.architectures[0])
    model, report = kind.from_pretrained(name, output_loading_info=True)
    assert not any(report.values()), report
    processor = transformers.AutoImageProcessor.from_pretrained(name, backend="pil")
    x = processor(images, return_tensors="pt").pixel_values
    return {"pixel_values": x, **model.eval()(x)}


def by_timm(name, images):
    import timm

    place = "local-dir" if Path(name).is_dir() else "hf-hub"
    model = timm.create_model(f"{place}:{name}", pretrained=True).eval()
    settings = timm.data.resolve_model_data_config(model)
    mode = "L" if settings["input_size"][0] == 1 else "RGB"
    transform = timm.data.create_transform(**settings)
    x = torch.stack([transform(image.convert(mode)) for image in images])
    return {"pixel_values": x, "logits" if model.num_classes else "pooler_output": model(x)}


def write_photos(folder):
    """Write scikit-learn's two photos in odd sizes and in several formats."""
    from sklearn.datasets import load_sample_images

    temple, flower = map(Image.fromarray, load_sample_images().images)
    folder.mkdir()
    temple.resize((1281, 1003)).save(folder / "a.jpg")
    flower.resize((333, 517)).save(folder / "b.png")
    flower.resize((21, 30)).convert("L").save(folder / "c.jpg")
    Image.merge("RGBA", [*flower.split(), temple.convert("L")]).save(folder / "d.png")
    return sorted(folder.iterdir())


def worst(ours, theirs):
    return max(cases.error(ours[name], theirs[name]) for name in theirs)


def compare(folder):
    import onnxruntime

    import singax
    from singax.inference.model_conversion import convert_model

    photos, work = write_photos(folder / "photos"), folder / "work"
    for title in [*cases.CASES, *MODELS]:
        name = title if title in MODELS else str(cases.write_model(title, work / "model"))
        theirs = answers(name, photos)
        x = {"pixel_values": theirs.pop("pixel_values")}
        convert_model(name, work / "converted")
        run = singax.load(work / "converted")
        yield Result(f"{title}, arrays", worst(run.predict(x), theirs), 1e-4)
        yield Result(f"{title}, files", worst(run.predict(folder / "photos"), theirs), 1e-4)
        run.export(work / "model.onnx")
        found = onnxruntime.InferenceSession(work / "model.onnx").run(list(theirs), x)
        yield Result(f"{title}, ONNX", worst(dict(zip(theirs, found, strict=True)), theirs), 1e-4)
        run.export(work / "back", format="transformers")
        yield Result(f"{title}, exported", worst(answers(str(work / "back"), photos), theirs), 1e-4)
        shutil.rmtree(work)


def saved_shapes(case, folder):
    """The names and shapes of the arrays that a case's library saves."""
    config = cases.CASES[case][0]
    if "architecture" in config:
        import timm

        arguments = {"num_classes": config["num_classes"], **config["model_args"]}
        saved = timm.create_model(config["architecture"], **arguments).state_dict()
    else:
        settings = transformers.AutoConfig.from_pretrained(cases.write_model(case, folder, {}))
        getattr(transformers, config["architectures"][0])(settings).save_pretrained(folder)
        saved = load_file(Path(folder) / "model.safetensors")
    return {name: tuple(array.shape) for name, array in saved.items()}


def record():
    shapes, found = {}, {}
    for case in cases.CASES:
        with tempfile.TemporaryDirectory() as folder:
            shapes[case] = saved_shapes(case, folder)
            cases.write_model(case, folder, cases.drawn(shapes[case]))
            theirs = answers(folder, cases.write_images(folder))
            found |= {f"{case}/{name}": array for name, array in theirs.items()}
    np.savez_compressed(cases.FILE, shapes=json.dumps(shapes), **found)
