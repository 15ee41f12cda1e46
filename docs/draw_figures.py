"""Runs the code of each page that shows a figure, and saves the figures in docs/images."""

import re
from contextlib import chdir
from pathlib import Path
from shutil import copy
from tempfile import TemporaryDirectory

import matplotlib.pyplot as plt

IMAGE_DIRECTORY = Path(__file__).resolve().with_name("images")
_BLOCK = re.compile(r"^( *)```python\n(.*?)^\1```", re.MULTILINE | re.DOTALL)


def extract_python_blocks(text):
    """Each block's source, padded so that a traceback gives the page's own line numbers."""
    return [
        "\n" * text.count("\n", 0, block.start(2)) + re.sub(f"(?m)^{block[1]}", "", block[2])
        for block in _BLOCK.finditer(text)
    ]


def list_figures(page):
    """The file names of the images that `page` shows and its code must save."""
    return re.findall(r"\]\(images/([\w.]+)\)", page.read_text(encoding="utf-8"))


def run_page(page, output_directory):
    plt.switch_backend("Agg")
    namespace = {"__name__": "__main__"}
    try:
        with chdir(output_directory):
            for block in extract_python_blocks(page.read_text(encoding="utf-8")):
                exec(compile(block, page, "exec"), namespace)
    finally:
        plt.close("all")


if __name__ == "__main__":
    for page in filter(list_figures, IMAGE_DIRECTORY.parent.glob("*.md")):
        with TemporaryDirectory() as directory:
            run_page(page, directory)
            for name in list_figures(page):
                copy(Path(directory, name), IMAGE_DIRECTORY)
