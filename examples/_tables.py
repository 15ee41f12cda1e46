"""Loads the data of the examples that scikit-learn does not bundle."""

import argparse
import csv

import numpy as np
import pandas as pd
from sklearn.datasets import fetch_openml


def load_table(usage, openml_name, *, version, target, numeric=None):
    """X and y, from the CSV file named on the command line, or else from OpenML.

    `target` and `numeric` name columns of the file. By default every feature must be a number.
    """
    parser = argparse.ArgumentParser(description=usage.splitlines()[0])
    parser.add_argument("csv", nargs="?", help=f"a CSV file with a {target!r} column")
    path = parser.parse_args().csv
    if path is None:
        return fetch_openml(openml_name, version=version, return_X_y=True)
    try:
        return read_table(path, target, numeric)
    except (OSError, ValueError, csv.Error) as error:
        parser.error(f"{path}: {error}")


def read_table(path, target, numeric):
    table = pd.read_csv(path, sep=None, engine="python", na_values="?", skipinitialspace=True)
    table = table.dropna(how="all").dropna(how="all", axis="columns")
    table.columns = table.columns.str.strip().str.lower()
    table = table.replace(r"^\s+|\s+$", "", regex=True)
    if missing := [name for name in [target, *(numeric or [])] if name not in table]:
        raise ValueError(f"no values for {missing}. The first line must name the columns.")
    y = table.pop(target)
    refuse(y, y.isna(), "a label")
    refuse(y, ~y.duplicated(keep=False), "a label that other rows have too")
    # One stray word would otherwise turn a column of numbers into categories.
    columns = table[numeric or table.columns]
    is_number = np.isfinite(columns.apply(pd.to_numeric, errors="coerce"))
    for name in columns.columns[~is_number.all()]:
        refuse(table[name], ~is_number[name], "a plain number, such as 1234.5")
    return table, y


def refuse(column, is_bad, expected):
    if is_bad.any():
        row = is_bad.idxmax()
        raise ValueError(
            f"data row {row + 1} has '{column[row]}' for {column.name!r}. Expected {expected}."
        )
