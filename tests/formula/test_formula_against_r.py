"""A formula has the same semantics as in R, or raises."""

import formulaic
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from skl_torch_logreg import Formula, LogisticRegression

TRAINING_ROWS = pd.DataFrame(
    {
        "x": [1, 2, 4, 7, 11, 16, 22, 29],
        "z": [0, 0, 0, 0, 1, 3, 5, 9],
        "a": list("pqrpqrpq"),
        "f": np.array([1, 0, 1, 1, 0, 0, 1, 0], bool),
        "g": np.array([1, 1, 0, 1, 0, 1, 0, 0], bool),
    }
)
NEW_ROWS = pd.DataFrame(
    {
        "x": [-3, 5, 40],
        "z": [0, 2, 9],
        "a": list("rpq"),
        "f": [True, False, True],
        "g": [True, True, False],
    }
)
# R 4.6.1, without the intercept's column:
#   tt <- terms(model.frame(formula, training_rows))
#   round(model.matrix(tt, model.frame(tt, new_rows)), 7)
R_MATRICES = {
    "ns(x, df=4)": [
        [0, 0.3274556, -0.8969436, 0.569488],
        [0.1746881, -0.1947175, 0.538065, -0.3416285],
        [0, -1.2656609, 0.597245, 1.6684159],
    ],
    "ns(x, df=1)": [[-0.1145405], [0.1145405], [1.1167702]],
    "ns(x, df=2)": [[-0.2651794, 0.154688], [0.2558622, -0.1433006], [-0.0559299, 1.7201258]],
    "ns(x, df=3)": [
        [0.2069211, -0.5455192, 0.3385981],
        [-0.1345949, 0.467828, -0.290376],
        [-1.0585148, 0.5406299, 1.5178849],
    ],
    "ns(x, knots=c(10, 3))": [
        [0.3685337, -0.8728431, 0.5043093],
        [-0.1498074, 0.6011921, -0.3463786],
        [-0.9265186, 0.4575441, 1.4689745],
    ],
    "ns(z, df=4)": [
        [0, 0, 0, 0],
        [0.6679011, 0.1748524, 0.1381833, -0.0744432],
        [0, -0.1566164, 0.39866, 0.7579564],
    ],
    "bs(z, df=6)": [
        [0, 0, 0, 0, 0, 0],
        [0, 0.0935065, 0.6679011, 0.2230215, 0.0155709, 0],
        [0, 0, 0, 0, 0, 1],
    ],
    "bs(x, knots=c(10, 3))": [
        [-30.8395062, 4.9664903, -0.1269841, 0, 0],
        [0.2204586, 0.6745353, 0.1033155, 0.0016906, 0],
        [0, -0.0962261, 1.0764791, -3.9166868, 3.9364339],
    ],
    "poly(x, 2)": [[-0.5426489, 0.9809249], [-0.2432564, -0.0474308], [1.0665857, 2.6953095]],
    "factor(a, c('r', 'q', 'p'))": [[0, 0], [0, 1], [1, 0]],
    "I(f + g)": [[2], [1], [1]],
    "I(-f)": [[-1], [0], [-1]],
    "I(f - g)": [[0], [-1], [1]],
    "exp(f)": [[2.7182818], [1], [2.7182818]],
    "I(-x^2)": [[-9], [-25], [-1600]],
    "I(x > 3 & f | !g)": [[0], [0], [1]],
    "I(!x > 3)": [[1], [0], [0]],
    "I((f & g) == g)": [[1], [0], [1]],
    "log(z + 1, 2)": [[0], [1.5849625], [3.3219281]],
    "x:f": [[0, -3], [5, 0], [0, 40]],
    "0 + f + a": [[0, 1, 0, 1], [1, 0, 0, 0], [0, 1, 1, 0]],
    "x %in% a": [[0, 0, -3], [5, 0, 0], [0, 40, 0]],
    "(x + a - 1)^2": [[-3, 0, 0, 1, 0, -3], [5, 1, 0, 0, 0, 0], [40, 0, 1, 0, 40, 0]],
    "x + (z - x)": [[-3, 0], [5, 2], [40, 9]],
    "a/x": [[0, 1, 0, 0, -3], [0, 0, 5, 0, 0], [1, 0, 0, 40, 0]],
    "(x + z)/f": [[-3, 0, 0, 0], [5, 2, 10, 0], [40, 9, 0, 360]],
    "-1 + a + 1": [[0, 1], [0, 0], [1, 0]],
}


@pytest.mark.parametrize("formula", R_MATRICES)
def test_transform_matches_r_model_matrix(formula):
    actual = Formula(formula).fit(TRAINING_ROWS).transform(NEW_ROWS)
    assert_allclose(actual, R_MATRICES[formula], atol=1e-7, rtol=0)


def test_sum_of_booleans_is_a_count():
    """R, on MASS::birthwt: glm(low ~ I((smoke==1) + (ht==1) + (ui==1)), binomial)."""
    cells = [[0, 0, 0], [0, 0, 1], [0, 1, 0], [1, 0, 0], [1, 0, 1], [1, 1, 0]]
    counts = [75, 18, 8, 7, 3, 4, 36, 20, 6, 7, 2, 3]  # of low = 0 and low = 1 in each cell
    X = pd.DataFrame(np.repeat(cells, 2, axis=0), columns=["smoke", "ht", "ui"])
    for formula, frame in [
        ("I((smoke==1) + (ht==1) + (ui==1))", X),
        ("I(smoke + ht + ui)", X.astype(bool)),
        ("np.add(smoke, np.add(ht, ui))", X.astype(bool)),
    ]:
        features = Formula(formula).fit_transform(frame)
        model = LogisticRegression(alpha=0).fit(features, [0, 1] * 6, sample_weight=counts)
        assert_allclose(np.exp(model.coef_), 2.41854171, rtol=1e-4)


def test_regression_splines_are_not_collinear_with_the_intercept():
    actual = Formula("cr(x, df=4)").fit(TRAINING_ROWS).transform(NEW_ROWS)
    assert_allclose(actual, R_MATRICES["ns(x, df=4)"], atol=1e-7)
    for formula in ("cr(x, df=4)", "cr(x, df=4, extrapolation='clip')", "cc(x, df=4)"):
        features = Formula(formula).fit_transform(TRAINING_ROWS)
        assert np.linalg.matrix_rank(np.column_stack((np.ones(8), features))) == 5


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        (". - A", "'A', which is not a column.*Did you mean 'a'"),
        (". - customer-id", "backticks: `customer-id`"),
        (". - x:unknown", "'unknown', which is not a column"),
        (". - log(unknown)", "'unknown', which is not a column"),
        ("x + x**2", r"I\(x \*\* 2\)"),
        ("x + x^3", r"I\(x \*\* 3\)"),
        ("x + x:x", r"I\(x \*\* 2\)"),
        ("x * x", r"I\(x \*\* 2\)"),
        ("z + log(x)^2", r"I\(log\(x\) \*\* 2\)"),
        ("x:z + x:a", "ambiguous without the term x,"),
        ("x:a + a:f", "ambiguous without the term a,"),
        ("x^0.5", "positive integer"),
        ("x / 100", "number in a term"),
        ("x:1", "number in a term"),
        ("x | a", "several parts"),
        ("x z", "Unexpected token 'z'"),
        ("log(x", "Unexpected end of input"),
        ("lag(x)", "'lag', an unknown function. Prefix"),
        ("I(a * 2)", "text operand"),
        ("I(a + a)", "text operand"),
        ("I(x == '1')", "compares a number with text"),
        ("I(a != 1)", "compares a number with text"),
        ("I(2)", "uses no column"),
        ("poly(z, 5)", "less than the number of distinct values, 5"),
        ("bs(x, knots=[40])", "must lie between"),
        ("ns(z * (z > 4), df=2)", "equals the lower bound"),
        ("ns(x, df=0)", "df must be at least 1"),
    ],
)
def test_invalid_formula_raises(formula, message):
    with pytest.raises(ValueError, match=message):
        Formula(formula).fit(TRAINING_ROWS.assign(**{"customer-id": range(8)}))


def test_quoting_preserves_token_boundaries():
    X = pd.DataFrame(
        {
            "smoker": ["non-smoker", "smoker", "(`smoker`"],
            "age": [1.0, 2.0, 6.0],
            "wage": [3.0, 5.0, 7.0],
            "a": [0.0, 1.0, 2.0],
            "a b": [1.0, 3.0, 5.0],
            "a_b": [9.0, 8.0, 1.0],
            "Sepal.Length": [1.0, 4.0, 9.0],
            "class": [2.0, 0.0, 1.0],
            "it's (x": [5.0, 6.0, 8.0],
        }
    )
    for formula, expected in {
        'I(`smoker` == "non-smoker")': [1, 0, 0],
        'I(smoker == "(`smoker`")': [0, 0, 1],
        "I(`age` * wage)": [3, 10, 42],
        "scale(`a`)": [-1, 0, 1],
        "I(center(`a b`) + a_b)": [7, 8, 3],
        "sqrt(Sepal.Length)": [1, 2, 3],
        "I(`class` + `it's (x`)": [7, 6, 9],
        """center(smoker == "it's")""": [0, 0, 0],
    }.items():
        transformer = Formula(formula)
        assert_allclose(transformer.fit_transform(X)[:, 0], expected)
        assert_allclose(transformer.transform(X[2:])[:, 0], expected[2:])


@pytest.mark.parametrize("labels", [list("0123"), range(4)])
def test_dot_includes_columns_with_numeric_names(labels):
    X = pd.DataFrame(np.arange(12.0).reshape(3, 4), columns=labels)
    assert_array_equal(Formula(".").fit(X).transform(X), X)
    assert Formula(". - `1`").fit(X).get_feature_names_out().tolist() == ["0", "2", "3"]
    assert_array_equal(Formula("I(`0` + `1`)").fit_transform(X)[:, 0], [1, 9, 17])


@pytest.mark.parametrize("name", ["C", "I", "log", "scale", "np", "contr", "abs"])
def test_column_does_not_shadow_function(name):
    formula = Formula("C(a, contr.sum) + I(x * 2) + log(x) + scale(z) + np.sin(x) + abs(z)")
    expected = formula.fit_transform(TRAINING_ROWS)
    X = TRAINING_ROWS.assign(**{name: np.nan})
    assert_array_equal(formula.transform(X), expected)
    assert_array_equal(formula.fit_transform(X), expected)
    X = pd.DataFrame({name: [1.0, 2.0]})
    assert_allclose(Formula(f"I(log({name}))").fit_transform(X)[:, 0], np.log([1, 2]))


def test_random_interactions_match_formulaic():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.choice(list("pqr"), (40, 4)), columns=list("abcd"))
    X = X.assign(x=rng.normal(size=40), z=rng.normal(size=40))
    for _ in range(60):
        terms = [":".join(rng.permutation(X.columns)[: rng.integers(1, 5)]) for _ in range(3)]
        formula = rng.choice(["", "0 + "]) + " + ".join(terms)
        try:
            actual = Formula(formula).fit_transform(X)
        except ValueError as error:
            assert "ambiguous" in str(error)
            continue
        expected = formulaic.model_matrix(formula, X).drop(columns="Intercept", errors="ignore")
        assert_allclose(actual, expected, err_msg=formula)
