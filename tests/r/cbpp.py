"""The data set `cbpp` of R's lme4, from Lesnoff et al. (2004)."""

import pandas as pd
from sklearn.pipeline import make_pipeline

from skl_torch_logreg import Formula, LogisticRegression, summarize

RECORDS = """
1,1,2,14 1,2,3,12 1,3,4,9 1,4,0,5 2,1,3,22 2,2,1,18 2,3,1,21 3,1,8,22 3,2,2,16 3,3,0,16 3,4,2,20
4,1,2,10 4,2,0,10 4,3,2,9 4,4,0,6 5,1,5,18 5,2,0,25 5,3,0,24 5,4,1,4 6,1,3,17 6,2,0,17 6,3,0,18
6,4,1,20 7,1,8,16 7,2,1,10 7,3,3,9 7,4,0,5 8,1,12,34 9,1,2,9 9,2,0,6 9,3,0,8 9,4,0,6 10,1,1,22
10,2,1,22 10,3,0,18 10,4,2,22 11,1,0,25 11,2,5,27 11,3,3,22 11,4,1,22 12,1,2,10 12,2,1,8 12,3,0,6
12,4,0,5 13,1,1,21 13,2,2,24 13,3,0,19 13,4,0,23 14,1,11,19 14,2,0,2 14,3,0,3 14,4,0,2 15,1,1,19
15,2,1,15 15,3,1,15 15,4,0,15
"""
CBPP = pd.DataFrame(
    [list(map(int, record.split(","))) for record in RECORDS.split()],
    columns=["herd", "period", "incidence", "size"],
).assign(proportion=lambda data: data["incidence"] / data["size"])


def fit_and_summarize(formula, data=CBPP, params=None, **options):
    """`params` go to the estimator, and `options` to `summarize`."""
    params = {"alpha": 0, "tol": 1e-12, "target_type": "proportions", **(params or {})}
    model = make_pipeline(Formula(formula), LogisticRegression(**params))
    model.fit(data, data["proportion"], logisticregression__sample_weight=data["size"])
    return summarize(model, data, data["proportion"], sample_weight=data["size"], **options)
