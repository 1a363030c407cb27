import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pydantic
import pytest
from data.shorthand import arrays, everything, image, opened, refusal, stored, write

import singax
from singax.base.position import Position
from singax.data import (
    DataSection,
    Field,
    Schema,
    Source,
    baseline,
    check_labels,
    open_data,
    open_split,
    register_source,
)


def npz(name, **fields):
    np.savez(name, **fields)
    return {"type": "npz", "path": name}


@pytest.mark.parametrize(
    "others",
    [
        {"validation": "0.1", "test": {"type": "digits", "split": "test"}},
        {"validation": {"fraction": 0.1, "group": "g"}, "test": 0.2},
        {"test": {"a": "digits", "b": {"type": "csv", "path": "b.csv", "label": "y"}}},
        {"test": {"time": "digits"}, "transforms": ["mirror", {"type": "resize", "size": 4}]},
    ],
)
def test_a_section_survives_being_written_out(others):
    section = DataSection(train="digits", **others)
    assert DataSection.model_validate(section.model_dump(mode="json")) == section


@pytest.mark.parametrize(
    ("others", "place"),
    [
        ({"validation": 1.5}, ("validation", "fraction")),
        ({"validation": {"fracton": 0.1}}, ("validation", "fracton")),
        ({"test": {"path": "t.npz"}}, ("test",)),
        ({"test": {"a": {"type": "digits", "split": "dev"}}}, ("test", "a", "split")),
        ({"test": {"train": "digits"}}, ("test",)),
    ],
)
def test_a_mistake_in_a_section_is_placed_at_its_key(others, place):
    with pytest.raises(pydantic.ValidationError) as caught:
        DataSection(train="digits", **others)
    assert place in [error["loc"] for error in caught.value.errors()]


def test_test_data_that_lacks_a_class_keeps_the_training_numbers():
    train = arrays(x=np.zeros(3), y=["emu", "ant", "cat"])
    data = opened(train, test=arrays(x=np.zeros(2), y=["emu", "cat"]))
    assert everything(data.tests["test"])["y"].tolist() == [2, 1]
    assert stored(data.schema).restore("y", np.array([2, 0])).tolist() == ["emu", "ant"]


def test_a_class_that_training_lacks_is_refused():
    test = arrays(x=np.zeros(2), y=["cat", "dgo"])
    message = refusal(opened, arrays(x=np.zeros(2), y=["cat", "dog"]), test=test)
    assert 'row 1: the class "dgo"' in message and 'did you mean "dog"' in message


def test_the_mistakes_of_every_set_are_reported_together():
    x = np.ones((4, 3))
    x[2, 1] = np.inf
    tests = {"wide": npz("wide.npz", x=np.ones((4, 5)), y=np.ones(4)), "bare": npz("bare.npz", x=x)}
    section = DataSection(
        train=npz("train.npz", x=x, y=[0, np.nan, 0, 0]),
        validation={"type": "npz", "path": "trian.npz"},
        test=tests,
    )
    message = refusal(open_data, section, seed=0, positions={"validation": Position("job.yaml", 4)})
    assert "train.npz: row 2: x holds inf" in message
    assert "train.npz: row 1: y holds nan" in message
    assert "job.yaml:4: data.validation: trian.npz does not exist" in message
    assert "wide.npz: a row of x has shape [5], but [3] in training" in message
    assert 'bare.npz: there is no field "y"' in message


@pytest.mark.parametrize("shape", [(6,), (6, 1), (6, 4)])
@pytest.mark.parametrize("label", [3, -1, 1.5])
def test_a_label_out_of_range_is_refused_with_its_row(label, shape):
    y = np.ones(shape, type(label))
    y.reshape(6, -1)[4, -1] = label
    dataset = opened(npz("d.npz", x=np.zeros(6), y=y)).train
    assert f"d.npz: row 4: y is {label}, but the net has 3" in refusal(
        check_labels, dataset, "y", 3
    )


def test_a_row_is_named_as_in_its_file_after_a_split():
    y = np.arange(20) % 3
    y[17] = 5
    data = opened(npz("d.npz", x=np.zeros(20), y=y), validation=0.5)
    assert "row 17" in refusal(check_labels, data.train, "y", 3)


def test_whole_floats_and_the_ignored_label_are_accepted():
    check_labels(opened(arrays(x=np.zeros(3), y=[2.0, -100, 0])).train, "y", 3, ignore=-100)


def test_more_text_classes_than_the_net_has_are_refused():
    dataset = opened(arrays(x=np.zeros(3), y=[*"abc"])).train
    assert "give the net 3" in refusal(check_labels, dataset, "y", 2)


def test_a_fingerprint_follows_the_content_and_not_the_file():
    x = np.arange(3000.0).reshape(1000, 3)
    first = opened(npz("a.npz", x=x)).fingerprints
    assert opened(npz("b.npz", x=x)).fingerprints == first
    x[501, 1] += 1
    assert opened(npz("a.npz", x=x)).fingerprints != first


def test_a_fingerprint_covers_every_row_that_streams(monkeypatch):
    monkeypatch.setattr("singax.data.columns.IN_MEMORY_BYTES", 0)
    x = np.arange(3000.0).reshape(1000, 3)
    for number in range(100):
        write(f"images/a/{number:03}.bmp", image(np.zeros((2, 2), np.uint8), "BMP"))

    def fingerprints():
        return [
            opened(s).fingerprints
            for s in (npz("a.npz", x=x), {"type": "images", "path": "images"})
        ]

    before = fingerprints()
    assert fingerprints() == before
    x[501, 1] += 1
    write("images/a/002.bmp", image(np.ones((2, 2), np.uint8), "BMP"))
    assert all(old != new for old, new in zip(before, fingerprints(), strict=True))


def test_a_built_in_set_is_never_its_own_test_set_by_default():
    assert DataSection(train="digits", test="digits").test.split == "test"
    with pytest.raises(pydantic.ValidationError, match="hold rows out"):
        DataSection(train="digits", validation="digits")


def test_one_set_opens_without_the_training_file():
    section = DataSection(train=npz("a.npz", x=[1.0], y=["b"]), test=npz("b.npz", x=[2.0], y=["b"]))
    schema = stored(open_data(section, seed=0).schema)
    Path("a.npz").unlink()
    assert everything(open_split(section, "test", seed=0, schema=schema))["x"] == [2]
    assert 'no "validation"' in refusal(open_split, section, "validation", seed=0, schema=schema)


def test_a_held_out_part_opens_again_as_it_was():
    section = DataSection(train=arrays(x=np.arange(30)), validation=0.2, test=0.2)
    data = open_data(section, seed=4)
    again = open_split(section, "validation", seed=4, schema=data.schema)
    assert again.fingerprint == data.validation.fingerprint != data.tests["test"].fingerprint


def test_a_registered_source_can_stream_and_a_resume_does_not_scan_it():
    asked = []

    class Squares:
        def __len__(self):
            return 5000

        def __getitem__(self, rows):
            asked.extend(rows)
            return rows[:, None] ** 2.0

    @register_source("test_squares")
    class Lazy(Source):
        def read(self):
            return {"x": Squares()}

    data = opened("test_squares")
    assert data.schema.fields == {"x": Field((1,), np.dtype("float32"))}
    assert len(set(asked)) == 5000
    fingerprints = data.fingerprints
    asked.clear()
    assert opened("test_squares", schema=data.schema).fingerprints == fingerprints
    assert len(asked) < 100


def test_a_schema_of_another_format_or_a_damaged_one_is_refused():
    assert "format 99" in refusal(Schema.from_json, {"format": 99})
    assert "damaged" in refusal(Schema.from_json, {"format": 1, "encodings": {"x": {}}})


def test_after_a_format_bump_an_older_schema_opens_and_a_newer_one_is_refused(monkeypatch):
    schema = opened(arrays(x=np.zeros(4), y=[2, 2, 2, 0])).schema
    written = schema.to_json()
    monkeypatch.setattr("singax.data.schema.FORMAT", written["format"] + 1)
    assert Schema.from_json(written) == schema
    newer = written | {"format": written["format"] + 2}
    assert "upgrade singax" in refusal(Schema.from_json, newer)


@pytest.mark.parametrize("version", [{}, {"format": "1"}, {"format": None}, {"format": 0}])
def test_a_schema_without_a_format_version_is_damaged(version):
    assert "damaged" in refusal(Schema.from_json, {"encodings": {}, **version})


def test_baselines_answer_with_what_was_typical_in_training():
    data = opened(arrays(x=np.zeros(4), y=[2, 2, 2, 0]), test=arrays(x=np.zeros(4), y=[2, 0, 0, 9]))
    test, schema = data.tests["test"], stored(data.schema)
    assert baseline(test, schema, "y", "probabilities") == {"accuracy": 1 / 4}
    assert baseline(test, schema, "y", "probabilities", ignore=9) == {"accuracy": 1 / 3}
    errors = np.array([2, 0, 0, 9]) - 1.5
    assert baseline(test, schema, "y", "values") == {"mse": np.mean(errors**2), "mae": 2.75}
    assert baseline(test, schema, "x", "values") == {}


def test_importing_the_package_leaves_the_readers_of_formats_alone():
    code = (
        "import sys, singax.data; print({'sklearn', 'PIL', 'pyarrow', 'lmdb'} & set(sys.modules))"
    )
    environment = os.environ | {"PYTHONPATH": str(Path(singax.__file__).parents[1])}
    assert (
        subprocess.check_output([sys.executable, "-c", code], env=environment).strip() == b"set()"
    )


def test_test_images_of_another_size_are_refused_when_the_data_is_opened():
    def images(name, side):
        header = bytes([0, 0, 8, 3, 0, 0, 0, 2, 0, 0, 0, side, 0, 0, 0, side])
        return {"type": "idx", "path": write(name, header + bytes(2 * side * side))}

    message = refusal(opened, images("train.idx", 3), test=images("test.idx", 4))
    assert "has shape [4, 4, 1], but [3, 3, 1] in training" in message
