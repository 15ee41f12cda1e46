"""Summaries that earlier releases pickled, and the format of new pickles.

Each file holds a dict of `summary`, a nested `smaller` summary or None, the columns of some `rows`,
and the `results` that `compute_results` returned in the release that saved it.
"""

import pickle
import pickletools
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from skl_torch_logreg import Summary

PATHS = sorted(Path(__file__).parents[1].joinpath("saved").glob("summary_*.pickle"))
pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")


def compute_results(summary, smaller, rows):
    """Map the name of each result to a list of plain values."""
    X = pd.DataFrame(rows)
    frames = {
        "to_frame": summary.to_frame(),
        "cov_params": summary.cov_params(),
        "predict_interval": summary.predict_interval(X),
        "estimate_contrast": summary.estimate_contrast(X, X[:1]),
        "marginal_effects": summary.marginal_effects(X, sample_weight=np.arange(len(X))),
    }
    results = {"text": [str(summary), summary._repr_html_(), summary.to_latex()]}
    if summary.interval_kind == "confidence":
        frames["term_tests"] = summary.term_tests()
        results["wald_test"] = list(summary.wald_test("age"))
    if summary.reference is None:
        frames["proportional_odds_test"] = summary.proportional_odds_test()
    if summary.concordance is not None:
        results["somers_d"] = [summary.concordance.somers_d]
    if smaller is not None:
        results["lr_test"] = list(summary.lr_test(smaller))
    for name, frame in frames.items():
        results[f"{name}.index"] = list(map(str, frame.index))
        results |= {f"{name}[{column}]": frame[column].tolist() for column in frame}
    return results


@pytest.mark.parametrize("is_saved_again", [False, True])
@pytest.mark.parametrize("path", PATHS, ids=lambda path: path.stem)
def test_a_saved_summary_gives_the_recorded_results(path, is_saved_again):
    saved = pickle.loads(path.read_bytes())
    if is_saved_again:
        saved = pickle.loads(pickle.dumps(saved))
    actual = compute_results(saved["summary"], saved["smaller"], saved["rows"])
    for name, expected in saved["results"].items():
        if isinstance(expected[0], str):
            assert actual[name] == expected, name
        else:
            assert_allclose(actual[name], expected, rtol=1e-6, atol=1e-12, err_msg=name)


@pytest.mark.parametrize("path", PATHS, ids=lambda path: path.stem)
def test_a_new_pickle_names_no_internal_module(path):
    serialized = pickle.dumps(pickle.loads(path.read_bytes())["summary"])
    strings = [value for _, value, _ in pickletools.genops(serialized) if isinstance(value, str)]
    assert "skl_torch_logreg" in strings
    assert not [value for value in strings if value.startswith(("skl_torch_logreg.", "torch"))]


def test_a_later_format_raises():
    state = pickle.loads(PATHS[0].read_bytes())["summary"].__getstate__()
    state["_format_version"] += 1
    with pytest.raises(ValueError, match="Upgrade the package"):
        Summary.__new__(Summary).__setstate__(state)
