"""Every Python block of the README and the docs runs, and draws the figures that its page shows."""

from pathlib import Path

import pytest
from draw_chart import CHART_PATH, draw_chart
from draw_figures import IMAGE_DIRECTORY, extract_python_blocks, list_figures, run_page
from matplotlib.testing.compare import compare_images

ROOT = Path(__file__).resolve().parents[1]
MAX_RMS_DIFFERENCE = 5  # of 255. Rounding moves a few pixels, and other data move many


def assert_current(path):
    difference = compare_images(IMAGE_DIRECTORY / path.name, path, MAX_RMS_DIFFERENCE)
    assert difference is None, "Draw the figures again, as CONTRIBUTING.md describes."


def test_only_python_blocks_are_taken():
    text = "```sh\nls\n```\n```python\na = 1\n```\n- In a list:\n  ```python\n  b = 2\n  ```\n"
    assert extract_python_blocks(text) == ["\n" * 4 + "a = 1\n", "\n" * 8 + "b = 2\n"]


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name
)
def test_page_runs(page, tmp_path):
    text = page.read_text(encoding="utf-8")
    assert len(extract_python_blocks(text)) == text.count("```python")
    run_page(page, tmp_path)
    for name in list_figures(page):
        assert_current(tmp_path / name)


def test_the_chart_shows_the_published_figures(tmp_path):
    draw_chart(tmp_path / CHART_PATH.name)
    assert_current(tmp_path / CHART_PATH.name)
