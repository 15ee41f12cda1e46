"""Every public name has a static, valid docstring, an example that runs, and specific types."""

import ast
import doctest
import inspect
import linecache
import re
import textwrap
from operator import attrgetter
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import pytest
from numpydoc.docscrape import NumpyDocString
from numpydoc.validate import validate

import skl_torch_logreg
from skl_torch_logreg import distributed, metrics, plot

PACKAGE = skl_torch_logreg.__name__
EXPORTS = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module, names in (
        (skl_torch_logreg, skl_torch_logreg.__all__),
        (metrics, [name for name in metrics.__all__ if not name.endswith("_scorer")]),
        (plot, plot.__all__),
        (distributed, ["Traffic", "measure_traffic"]),
    )
    for name in names
}
METHODS = {
    f"{path}.{name}": method
    for path, owner in EXPORTS.items()
    if inspect.isclass(owner)
    for name, method in inspect.getmembers(owner, inspect.isroutine)
    if name[0] != "_" and (getattr(method, "__module__", None) or "").startswith(PACKAGE)
}
CALLABLES = EXPORTS | METHODS
# The summary is on the line of the quotes, and needs no extended summary or "See Also" section.
IGNORED_CHECKS = {"GL01", "ES01", "SA01"}


@pytest.mark.parametrize("path", CALLABLES)
def test_docstring_passes_numpydoc_validation(path):
    ignored = IGNORED_CHECKS | ({"EX01"} if path in METHODS else set())  # its class has the example
    if CALLABLES[path] is skl_torch_logreg.Summary:
        ignored.add("PR01")  # only `summarize` calls its constructor
    assert [error for error in validate(path)["errors"] if error[0] not in ignored] == []


@pytest.mark.parametrize("path", CALLABLES)
def test_docstring_is_a_literal_in_the_source(path):
    linecache.checkcache()
    (definition,) = ast.parse(textwrap.dedent(inspect.getsource(CALLABLES[path]))).body
    assert definition.name == path.rpartition(".")[2]
    assert ast.get_docstring(definition) == inspect.cleandoc(CALLABLES[path].__doc__)


@pytest.mark.parametrize("path", EXPORTS)
def test_example_runs(path):
    plt.switch_backend("Agg")
    example = doctest.DocTestParser().get_doctest(EXPORTS[path].__doc__, {}, path, None, None)
    result = doctest.DocTestRunner(verbose=False).run(example)
    plt.close("all")
    assert result.attempted > 0 == result.failed


@pytest.mark.parametrize("path", [path for path in CALLABLES if not path.endswith("Warning")])
def test_signature_has_specific_types(path):
    signature = inspect.signature(CALLABLES[path])
    parameters = [p for p in signature.parameters.values() if p.name != "self"]
    assert [p.name for p in parameters if p.annotation in (Any, p.empty)] == []
    assert signature.return_annotation is not Any


def test_the_api_page_lists_every_name():
    text = (Path(__file__).parents[1] / "docs" / "api.md").read_text(encoding="utf-8")
    listed = {
        f"{module}.{name}"
        for module, names in re.findall(r"currentmodule:: (\S+).*?\n\n(.*?)```", text, re.DOTALL)
        for name in names.split()
    }
    assert listed == set(EXPORTS)


@pytest.mark.parametrize(
    ("first_name", "second_name", "differing_names"),
    [
        ("TorchLogisticClassifier", "LogisticRegression", set()),
        ("TorchLogisticClassifier", "TorchOrdinalClassifier", {"solver"}),
        ("TorchLogisticClassifierCV", "LogisticRegressionCV", {"random_state", "scoring"}),
        (
            "TorchLogisticClassifier",
            "TorchLogisticClassifierCV",
            {"class_weight", "max_iter", "n_jobs", "random_state", "solver", "target_type"},
        ),
    ],
)
def test_shared_parameters_have_one_description(first_name, second_name, differing_names):
    first, second = (
        {p.name: p.desc for p in NumpyDocString(estimator_type.__doc__)["Parameters"]}
        for estimator_type in attrgetter(first_name, second_name)(skl_torch_logreg)
    )
    shared_names = first.keys() & second.keys()
    assert {name for name in shared_names if first[name] != second[name]} == differing_names
