"""The American National Election Study of 1996, which statsmodels bundles."""

import numpy as np
import pandas as pd
from statsmodels.datasets import anes96

PARTIES = ["democrat", "independent", "republican"]


def load_election():
    """`weight`, `place` and `region` are derived from the population, to simulate a design."""
    raw = anes96.load_pandas().data
    return pd.DataFrame(
        {
            "vote": raw["vote"].astype(int),
            "party": pd.cut(raw["PID"], [-1, 1, 4, 6], labels=PARTIES),
            "school": np.select([raw["educ"] < 4, raw["educ"] < 6], ["basic", "college"], "degree"),
            "reader": (raw["TVnews"] < 3).astype(int),
            "age": raw["age"].astype(int),
            "income": raw["income"],
            "weight": 37.3 * (1 + np.sqrt(raw["popul"])),
            "place": raw["popul"].astype(int),
            "region": raw["popul"].astype(int) % 5,
        }
    )


if __name__ == "__main__":
    print(load_election().to_csv(index=False))
