"""Fitting and predicting on Dask collections. This is the only package that imports Dask."""

from .blocks import create_placeholder_row, is_frame
from .dataset import read_dataset
from .prediction import predict
from .traffic import Traffic, measure_traffic

__all__ = [
    "Traffic",
    "create_placeholder_row",
    "is_frame",
    "measure_traffic",
    "predict",
    "read_dataset",
]
