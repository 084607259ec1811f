import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if "```python" in page.read_text()]
LONG = ("fine-tuning.md",)


@pytest.mark.parametrize(
    "page", [pytest.param(x, marks=[pytest.mark.long] * (x.name in LONG)) for x in PAGES], ids=lambda page: page.name
)
def test_code_samples_run(page):
    try:
        exec("\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.S)), {})
    except OSError as error:
        if "huggingface.co" in str(error):
            pytest.skip("can't fetch the pretrained model")
        raise
