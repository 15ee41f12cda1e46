"""Times the way from a data frame to a table against statsmodels on Adult, and some larger jobs."""

import argparse
from functools import partial

import numpy as np
import pandas as pd
import statsmodels.api as sm
import statsmodels.formula.api as smf
from harness import duration, print_setting, print_table, speed_up, warm_seconds
from scipy.special import expit
from sklearn.datasets import fetch_openml
from sklearn.pipeline import make_pipeline

from skl_torch_logreg import Formula, LogisticRegression, summarize

# Both have a finite optimum and no collinear columns, which statsmodels needs.
FORMULAS = [
    "age + education_num + race * sex + hours_per_week + marital_status",
    "age + education + marital_status + occupation + relationship + race + sex + capital_gain"
    " + capital_loss + hours_per_week",
]


def adult(path):
    table = fetch_openml("adult", version=2).frame if path is None else pd.read_csv(path)
    table.columns = table.columns.str.replace("-", "_")
    table["y"] = table.pop(table.columns[-1]).astype(str).str.contains(">").astype(int)
    return table.assign(occupation=table["occupation"].astype(object).fillna("?"))


def our_summary(formula, table, **options):
    model = make_pipeline(Formula(formula), LogisticRegression(alpha=0)).fit(table, table["y"])
    return summarize(model, table, table["y"], **options)


def their_summary(formula, table):
    result = smf.logit(f"y ~ {formula}", table).fit(disp=0)
    result.summary()
    return result


def compared(job, ours, theirs):
    (our_time, _), (their_time, _) = warm_seconds(ours), warm_seconds(theirs)
    return job, duration(our_time), duration(their_time), speed_up(our_time, their_time)


def alone(job, ours):
    return job, duration(warm_seconds(ours)[0]), "", ""


def on_adult(formula, table):
    ours, theirs = partial(our_summary, formula, table), partial(their_summary, formula, table)
    summary, result = ours(), theirs()
    np.testing.assert_allclose(np.sort(summary.std_err), np.sort(result.bse), rtol=1e-3)
    name, X, y = f"Adult, {len(summary.terms)} terms", result.model.exog, table["y"]
    yield compared(f"{name}: formula, fit and table", lambda: repr(ours()), theirs)
    yield compared(
        f"{name}: fit and table, from an array",
        lambda: summarize(LogisticRegression(alpha=0).fit(X[:, 1:], y), X[:, 1:], y),
        lambda: sm.Logit(y, X).fit(disp=0).bse,
    )
    effects = partial(summary.marginal_effects, table)
    yield compared(f"{name}: marginal effects", effects, result.get_margeff)


def simulated():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(5000, 20))
    y = rng.binomial(1, expit(X @ rng.normal(0, 0.3, 20)))
    for firth in (False, True):
        model = LogisticRegression(alpha=0, firth=firth).fit(X, y)
        job = f"Profile intervals, 20 terms on 5,000 rows{', Firth' * firth}"
        yield alone(job, partial(summarize, model, X, y, ci="profile"))
    codes = rng.integers(300, size=(200_000, 10))
    table = pd.DataFrame(codes, columns=list("abcdefghij")).astype("category")
    table["y"] = rng.binomial(1, expit(rng.normal(0, 0.3, (300, 10))[codes, range(10)].sum(1)))
    job = "Ten categories of 300 levels on 200,000 rows: formula, fit and table"
    yield alone(job, partial(our_summary, ". - y", table))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("csv", nargs="?", help="Adult, with the target last (default: OpenML)")
    table = adult(parser.parse_args().csv)
    print_setting()
    rows = [row for formula in FORMULAS for row in on_adult(formula, table)]
    print_table(("Job", "Ours", "statsmodels", "Speed-up"), [*rows, *simulated()])
