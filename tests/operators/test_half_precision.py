"""bfloat16 products on a GPU change only the speed of a fit, and never widen all of X."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from test_cuda import measure_peak_gpu_bytes, mock_gpu  # noqa: F401

from skl_torch_logreg import TorchLogisticClassifier
from skl_torch_logreg.operators.half_precision import SplitProducts, split_into_bfloat16

# ruff: noqa: F811

DTYPES = [torch.float32, torch.float16, torch.bfloat16]


def simulate_embeddings(row_count, column_count, class_count, dtype):
    rng = np.random.default_rng(0)
    scales = np.arange(1, column_count + 1, dtype=np.float32) ** -0.5
    X = rng.standard_normal((row_count, column_count), np.float32) * scales + 0.3
    logits = X @ rng.standard_normal((column_count, class_count), np.float32)
    y = (logits - logits.mean(0) + rng.gumbel(size=logits.shape)).argmax(1)
    return torch.from_numpy(X).to(dtype), y


def compute_objective(model, X, y):
    coef, intercept = (torch.tensor(part, dtype=float) for part in (model.coef_, model.intercept_))
    logits = X.double() @ coef.T + intercept
    loss = torch.nn.functional.cross_entropy(logits, torch.from_numpy(y), reduction="sum")
    return (loss + coef.square().sum() / 2).item()


@pytest.mark.parametrize("dtype", DTYPES)
def test_split_products_have_sixteen_bits(dtype):
    X = simulate_embeddings(500, 64, 2, dtype)[0]
    coef, per_row = torch.randn(64, 8), torch.randn(500, 8)
    products = SplitProducts(split_into_bfloat16(X.cuda()))
    for actual, matrix, operand in (
        (products.multiply(coef.cuda()), X.double(), coef.double()),
        (products.multiply_transposed(per_row.cuda()), X.double().T, per_row.double()),
    ):
        assert actual.dtype == torch.float32
        assert (
            (actual.cpu() - matrix @ operand).abs() <= 2**-15 * matrix.abs() @ operand.abs()
        ).all()


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_fit_with_half_precision_products_reaches_the_optimum(dtype, mock_gpu):
    if mock_gpu is None:
        X, y = simulate_embeddings(20_000, 2048, 500, dtype)
    else:  # with this throughput, a small problem takes the same path
        mock_gpu.throughput = replace(mock_gpu.throughput, bytes=2**20)
        X, y = simulate_embeddings(8000, 600, 12, dtype)
    y = np.unique(y, return_inverse=True)[1]
    model = TorchLogisticClassifier(device="cuda").fit(X.cuda(), y)
    reference = TorchLogisticClassifier().fit(X.double().cuda(), y)
    excess = 1 - compute_objective(reference, X, y) / compute_objective(model, X, y)
    assert excess <= model.optimality_gap_ <= 1e-5
    assert mock_gpu is None or mock_gpu.n_half_products > 0


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_half_precision_x_needs_less_than_its_own_size_again():
    X, y = simulate_embeddings(200_000, 512, 12, torch.bfloat16)
    X, model = X.cuda(), TorchLogisticClassifier(max_iter=1)
    assert measure_peak_gpu_bytes(lambda: model.fit(X, y)) < X.nbytes
