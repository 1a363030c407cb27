"""The choice among kernels."""

import jax
import numpy as np
import pytest

from singax.base.errors import InputError
from singax.base.files import cache_folder
from singax.kernels import Choice, Kernels, native, timings

pytestmark = pytest.mark.usefixtures("instruction_sets")


def choice(kernels, x=(8, 16, 16, 32), weight=(3, 3, 32, 32), stride=1, pad=1, bias=None):
    axes = len(x) - 2
    options = {"stride": (stride,) * axes, "padding": ((pad, pad),) * axes, "dilation": (1,) * axes}
    operands = [shape and jax.ShapeDtypeStruct(shape, "float32") for shape in (x, weight, bias)]
    with kernels.recording() as made:
        jax.eval_shape(
            lambda *a: kernels.conv(*a, **options, groups=x[-1] // weight[-2]), *operands
        )
    [only] = made
    return only


@pytest.mark.parametrize(
    ("case", "kernel"),
    [
        ({}, "winograd4"),
        ({"weight": (5, 5, 32, 32)}, "winograd4"),
        ({"stride": 2}, "direct"),
        ({"weight": (1, 1, 32, 32)}, "direct"),
        ({"x": (1, 2, 2, 512), "weight": (3, 3, 512, 512)}, "direct"),
        ({"weight": (3, 3, 1, 32)}, "depthwise"),
        ({"x": (2, 5, 5, 5, 4), "weight": (3, 3, 3, 4, 4)}, "reference"),
        ({"x": (0, 16, 16, 32)}, "reference"),
        ({"pad": -1}, "reference"),
        ({"bias": (1,)}, "reference"),
    ],
)
def test_the_cost_rule_chooses_by_shape(case, kernel):
    assert choice(Kernels(), **case).kernel == kernel


def test_an_operations_name_is_readable_and_the_same_in_every_mode():
    name = (
        "conv float32 [8,16,16,32] [3,3,32,32] - - "
        "stride=[1,1] padding=[[1,1],[1,1]] dilation=[1,1] groups=1 relu=False"
    )
    assert choice(Kernels()) == Choice(name, "winograd4")
    assert choice(Kernels("reference")) == Choice(name, "reference")


@pytest.mark.parametrize("platform", ["gpu", "tpu"])
def test_accelerators_take_the_reference(platform):
    assert choice(Kernels(platform=platform)).kernel == "reference"


def test_shapes_that_do_not_fit_never_reach_a_kernel(normal):
    with pytest.raises(TypeError, match="contracting dimensions"):
        Kernels().dense(normal(8, 3), normal(4, 5), None)


@pytest.mark.parametrize("dtype", [bool, np.int8])
def test_an_operand_of_another_type_never_reaches_a_kernel(normal, dtype):
    y = Kernels().dense(normal(8, 3), np.zeros((3, 5), dtype), np.ones(5, np.float32))
    np.testing.assert_array_equal(y, 1)


def test_the_workspace_limit_rules_out_hungry_kernels():
    assert (
        choice(Kernels(workspace=1 << 20), x=(4, 16, 16, 128), weight=(3, 3, 128, 128)).kernel
        == "direct"
    )
    assert choice(Kernels(workspace=0)).kernel == "reference"


def test_a_pinned_kernel_is_used():
    pinned = {choice(Kernels()).operation: "winograd2"}
    assert choice(Kernels(pinned=pinned)).kernel == "winograd2"


def test_an_unavailable_pinned_kernel_warns_once_and_is_replaced(caplog):
    kernels = Kernels(pinned={choice(Kernels()).operation: "fft"})
    assert [choice(kernels).kernel for _ in range(2)] == ["winograd4"] * 2
    assert len(caplog.records) == 1
    assert '"fft" is not available' in caplog.text


class TestTimed:
    @pytest.fixture
    def measured(self, monkeypatch):
        """The candidates of each measurement, in which winograd2 wins and then direct."""
        calls = []

        def measure(candidates, operands):
            calls.append([candidate.name for candidate in candidates])
            return {name: {"winograd2": 1.0, "direct": 2.0}.get(name, 3.0) for name in calls[-1]}

        monkeypatch.setattr(timings, "measure", measure)
        return calls

    def test_the_fastest_wins_and_is_remembered(self, measured):
        assert [choice(Kernels("timed")).kernel for _ in range(2)] == ["winograd2"] * 2
        assert measured == [["direct", "winograd2", "winograd4", "reference"]]

    def test_remembered_times_do_not_override_the_workspace(self, measured):
        choice(Kernels("timed"))
        assert choice(Kernels("timed", workspace=400_000)).kernel in ("direct", "reference")
        assert len(measured) == 1

    @pytest.mark.parametrize("damage", [b"", b"\xff", b"[]", b'{"seconds": {"direct": null}}'])
    def test_a_damaged_cache_is_replaced(self, measured, damage):
        choice(Kernels("timed"))
        [path] = (cache_folder() / "kernels").iterdir()
        path.write_bytes(damage)
        assert [choice(Kernels("timed")).kernel for _ in range(2)] == ["winograd2"] * 2
        assert len(measured) == 2

    def test_a_cache_that_cannot_be_written_is_done_without(self, measured):
        cache_folder().write_text("a file, where a folder should be")
        kernels = Kernels("timed")
        assert [choice(kernels).kernel for _ in range(2)] == ["winograd2"] * 2
        assert len(measured) == 1

    def test_real_timing_works_in_the_middle_of_a_trace(self, normal):
        x, weight = normal(8, 3), normal(3, 5)
        y = jax.jit(lambda x: Kernels("timed").dense(x, weight, None))(x)
        np.testing.assert_allclose(y, x @ weight, atol=1e-5)
        assert len(list((cache_folder() / "kernels").iterdir())) == 1


class TestLibrary:
    @pytest.fixture(autouse=True)
    def _reload(self, instruction_sets):
        native.instruction_sets.cache_clear()
        yield
        native.instruction_sets.cache_clear()

    def test_without_it_one_warning_says_how_to_get_it(self, monkeypatch, tmp_path, caplog, normal):
        monkeypatch.setattr(native, "_FOLDER", tmp_path)
        kernels = Kernels()
        with kernels.recording() as made:
            kernels.max_pool(normal(1, 4, 1), kernel=(2,), stride=(2,), padding=((0, 0),))
        assert [made[0].kernel, choice(Kernels()).kernel] == ["tiled", "reference"]
        assert len(caplog.records) == 1
        assert "install a C++ compiler" in caplog.text

    def test_a_damaged_one_is_done_without(self, monkeypatch, tmp_path, caplog):
        (tmp_path / "_portable.so").write_text("not a library")
        monkeypatch.setattr(native, "_FOLDER", tmp_path)
        assert choice(Kernels()).kernel == "reference"
        assert len(caplog.records) == 1

    def test_one_built_for_a_newer_jaxlib_is_not_registered(self, monkeypatch, caplog):
        monkeypatch.setattr(native, "_ffi_version", lambda: (0, 0))
        assert choice(Kernels()).kernel == "reference"
        assert "another release of jaxlib" in caplog.text

    def test_an_unknown_instruction_set_is_refused(self, monkeypatch):
        monkeypatch.setenv("SINGAX_ISA", "portible")
        with pytest.raises(InputError, match='did you mean "portable"'):
            choice(Kernels())
