"""docs/eager.md, docs/api.md and the script that writes the latter."""

import re
import runpy

import pytest
from small_jobs import ROOT


@pytest.mark.parametrize("page", ["eager.md", "api.md"])
def test_the_examples_run(page):
    blocks = re.findall(
        r"```python\n(.*?)```", (ROOT / "docs" / page).read_text("utf-8"), re.DOTALL
    )
    assert len(blocks) > 3
    names = {"__name__": "guide"}
    for code in blocks:
        exec(code, names)


def test_the_reference_is_up_to_date():
    script = runpy.run_path(str(ROOT / "scripts/api-reference"))
    assert script["page"]() == (ROOT / "docs/api.md").read_text("utf-8"), (
        "run scripts/api-reference"
    )
