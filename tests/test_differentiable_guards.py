"""`fit_differentiable` with a vector `alpha`, and with reduced-precision matrix products."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from skl_torch_logreg import fit_differentiable


class EmulatedTF32(TorchDispatchMode):
    """Rounds the operands of each float32 matrix product to TF32's ten fraction bits."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.overloadpacket.__name__ in ("mm", "bmm", "matmul", "addmm", "baddbmm"):
            args = [round_to_tf32(argument) for argument in args]
        return function(*args, **(kwargs or {}))


def round_to_tf32(value):
    if getattr(value, "dtype", None) != torch.float32:
        return value
    return ((value.contiguous().view(torch.int32) + 2**12) & -(2**13)).view(torch.float32)


@pytest.fixture
def allowed_tf32():
    backend = torch.backends.mkldnn.matmul
    previous_precision = backend.fp32_precision
    backend.fp32_precision = "tf32"
    yield
    backend.fp32_precision = previous_precision


def simulate(shape, class_count):
    X = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    return X, torch.arange(shape[-2]) % class_count


def compute_gradients(X, y, tol):
    inputs = [value.requires_grad_() for value in (X.clone(), torch.ones(()), torch.ones(len(y)))]
    coef, intercept = fit_differentiable(inputs[0], y, *inputs[1:], tol=tol)
    return torch.autograd.grad(coef.exp().sum() + intercept.square().sum(), inputs)


@pytest.mark.parametrize(
    ("shape", "class_count"), [((200, 10), 2), ((4, 20, 50), 5), ((3, 300, 60), 8)]
)
def test_gradients_are_within_tol_if_the_caller_allows_tf32(shape, class_count, allowed_tf32):
    X, y = simulate(shape, class_count)
    expected_gradients = compute_gradients(X.double(), y, 1e-8)
    with EmulatedTF32():
        gradients = compute_gradients(X, y, 1e-4)
    for actual, expected in zip(gradients, expected_gradients, strict=True):
        assert actual.dtype == torch.float32
        assert (actual - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize("length", [3, 4])
def test_vector_alpha_needs_a_problem_axis(length):
    X, y = simulate((30, 4), 2)
    alphas = torch.arange(1.0, length + 1)
    with pytest.raises(ValueError, match=rf"one problem.*y\.expand\({length}, -1\)"):
        fit_differentiable(X, y, alphas)
    expected = torch.stack([fit_differentiable(X, y, alpha)[0] for alpha in alphas])
    assert_close(fit_differentiable(X, y.expand(length, -1), alphas)[0], expected)
