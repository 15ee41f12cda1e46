"""Term names, rendering, pickling, and the credit scoring example."""

import pickle
import runpy
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.compose import make_column_transformer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler
from test_summary import TABLE_X, TABLE_Y, fit_unpenalized, simulate_data

from skl_torch_logreg import Formula, TorchLogisticClassifier, TorchOrdinalClassifier, summarize


def test_nested_pipelines_name_the_terms():
    X, y = simulate_data()
    table = pd.DataFrame({"age": X[:, 0], "city": np.where(X[:, 1] > 0, "b", "a")})
    encoder = make_column_transformer(
        (OneHotEncoder(drop="first"), ["city"]),
        remainder="passthrough",
        verbose_feature_names_out=False,
    )
    inner_pipeline = make_pipeline(
        StandardScaler(), "passthrough", TorchLogisticClassifier(C=np.inf)
    )
    model = make_pipeline(make_pipeline(encoder), inner_pipeline).fit(table, y)
    summary = summarize(model, table, y)
    assert summary.terms == ["intercept", "city_b", "age"]
    assert_allclose(summary.coef[1:], inner_pipeline[-1].coef_[0])


def test_a_step_without_feature_names_gives_numbered_terms():
    model = make_pipeline(FunctionTransformer(np.asarray), TorchLogisticClassifier())
    table = pd.DataFrame({"dose": TABLE_X[:, 0]})
    assert summarize(model.fit(table, TABLE_Y), table, TABLE_Y).terms == ["intercept", "x0"]


def test_the_fitted_order_applies_to_y_without_categories():
    X, y = simulate_data(3)
    labels = pd.Series(pd.Categorical.from_codes(y, ["low", "mid", "high"], ordered=True))
    model = fit_unpenalized(X, labels, TorchOrdinalClassifier)
    assert summarize(model, X, labels.tolist()).terms[:2] == ["low|mid", "mid|high"]


def test_text_table():
    lines = repr(summarize(fit_unpenalized(TABLE_X, TABLE_Y), TABLE_X, TABLE_Y)).splitlines()
    assert lines[0] == "Logistic regression: log-odds of class 1 against class 0"
    assert lines[5].split() == "x0 2.1972 1.6330 1.35 0.1785 -1.0034 5.3978 9.0000".split()  # noqa: SIM905


def test_names_and_labels_are_escaped_in_html():
    name = "<script>a&b</script>"
    X = pd.DataFrame({name: TABLE_X[:, 0], "<i>": TABLE_X[:, 0]})
    y = np.array(["<u>", "<v>"])[TABLE_Y]
    html = summarize(fit_unpenalized(X, y), X, y)._repr_html_()
    assert "&lt;script&gt;a&amp;b" in html
    assert not any(tag in html for tag in ("<script>", "<i>", "<u>", "<v>"))


def test_latex():
    X = pd.DataFrame({"dose": np.where(TABLE_X[:, 0], "[50%]_$\\x", "<a&b>")})
    model = make_pipeline(Formula("dose"), TorchLogisticClassifier(C=np.inf)).fit(X, TABLE_Y)
    assert summarize(model, X, TABLE_Y).to_latex().splitlines()[3:8] == [
        r"Term & Coefficient & SE & Odds ratio & 95\% CI & $p$ \\",
        r"\midrule",
        r"intercept & $-1.10$ & 1.15 &  &  & 0.341 \\",
        r"dose{[}\textless{}a\&b\textgreater{}{]} &  &  & 1 & reference &  \\",
        r"dose{[}{[}50\%{]}\_\$\textbackslash{}x{]} & 2.20 & 1.63 & 9.00 & 0.37 to 220.93 & 0.178 \\",  # noqa: E501
    ]


def test_latex_resolves_an_odds_ratio_near_one():
    X = TABLE_X * 1e6
    row = summarize(fit_unpenalized(X, TABLE_Y), X, TABLE_Y).to_latex().splitlines()[6]
    assert r"$2.20 \times 10^{-6}$" in row
    assert "1.0000022 & 0.9999990 to 1.0000054" in row


def test_the_model_is_unmodified_and_the_pickle_size_is_bounded():
    X, y = simulate_data(row_count=100_000)
    model = fit_unpenalized(X, y)
    serialized_model = pickle.dumps(model)
    summary = summarize(model, X, y)
    assert pickle.dumps(model) == serialized_model
    assert len(pickle.dumps(summary)) < 75_000
    assert repr(pickle.loads(pickle.dumps(summary))) == repr(summary)


def test_a_pickle_names_the_public_path_of_summary():
    summary = summarize(fit_unpenalized(TABLE_X, TABLE_Y), TABLE_X, TABLE_Y)
    assert b"cskl_torch_logreg\nSummary\n" in pickle.dumps(summary, protocol=2)


def test_credit_scoring_example(get_shared_path, tmp_path, monkeypatch, capsys):
    pytest.importorskip("matplotlib").use("Agg")
    script = Path(__file__).parents[2] / "examples" / "credit_scoring.py"
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(script.parent)
    monkeypatch.setattr(sys, "argv", [str(script), str(get_shared_path("german_credit.csv"))])
    runpy.run_path(str(script), run_name="__main__")
    output = capsys.readouterr().out
    assert "duration" in output
    assert "Held-out" in output
    assert (tmp_path / "credit_scoring.png").stat().st_size > 10_000
