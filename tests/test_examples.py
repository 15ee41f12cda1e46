"""Each example, run as a script. They run in this process, to spare the import of torch."""

import csv
import re
import runpy
import sys
from pathlib import Path

import matplotlib
import pandas as pd
import pytest
from matplotlib import pyplot as plt
from sklearn.datasets import load_wine

matplotlib.use("Agg")

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"


@pytest.fixture
def run(monkeypatch, tmp_path, capsys):
    """Runs an example in an empty folder, and returns what it printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(EXAMPLES)

    def run_example(name, *arguments, has_plot=True):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
        if has_plot:
            assert plt.imread(f"{name}.png")[..., :3].std() > 0
        return capsys.readouterr().out

    yield run_example
    plt.close("all")
    sys.modules.pop("_tables", None)


def figure(label, output):
    return float(re.search(rf"^{label}: ([-\d.]+)", output, re.MULTILINE)[1])


def test_grid_search_agrees_with_scikit_learn_and_needs_no_matplotlib(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    lines = run("grid_search", has_plot=False).splitlines()
    theirs, ours = (line.replace("%", "").split() for line in lines[2:4])
    assert (theirs[0], ours[0]) == ("scikit-learn", "skl-torch-logreg")
    assert ours[1] == theirs[1]
    assert float(ours[2]) == pytest.approx(float(theirs[2]), abs=1e-3)
    assert float(ours[3]) > 94


def test_district_effects(run):
    output = run("district_effects")
    assert "Standard deviation of district (60 levels): 0.4786" in output
    assert figure("Log loss in unseen districts", output) < 0.66


def test_breast_cancer(run):
    assert figure("Test accuracy", run("breast_cancer")) > 94


def test_adult_income(run, get_shared_path):
    output = run("adult_income", get_shared_path("adult.csv.gz"))
    assert "missing answer: 3,620 of 48,842" in output
    assert figure("Test accuracy", output) > 85
    assert figure("KS statistic", output) > 0.6
    assert figure("Concordant pairs", output) > 90


@pytest.mark.parametrize("name", ["seeds.csv", "seeds_199.csv"])
def test_wheat_seeds(run, get_shared_path, name):
    assert figure("Cross-validated accuracy", run("wheat_seeds", get_shared_path(name))) > 90


def test_iris_gradient_descent(run):
    output = run("iris_gradient_descent")
    assert figure("Test accuracy", output) == 100
    assert figure("Cost in the last epoch", output) < figure("Cost in the first epoch", output) / 4


def test_screening_test(run):
    output = run("screening_test")
    assert figure("Tuned threshold", output) < figure("Default threshold", output)
    assert figure("Tuned false negatives", output) < figure("Default false negatives", output) / 2


def test_wine_quality(run, get_shared_path):
    output = run("wine_quality", get_shared_path("winequality_white.csv.gz"))
    assert figure("Within one grade", output) > 90
    baseline = figure("Mean absolute error of the median grade", output)
    assert figure("Mean absolute error", output) < 0.9 * baseline


def test_gene_selection(run, get_shared_path):
    output = run("gene_selection", get_shared_path("golub_leukemia.csv.gz"))
    assert 0 < figure("Genes selected", output) < 48  # the number of training rows
    assert figure("Test accuracy", output) > 85


def test_without_a_path_the_data_is_asked_of_openml(run, monkeypatch):
    def fetch_openml(name, *, version, return_X_y):
        assert (name, version) == ("seeds", 1)
        X, y = load_wine(return_X_y=return_X_y, as_frame=True)
        return X, pd.Series(y.astype(str), dtype="category")  # as OpenML gives its classes

    monkeypatch.setattr("sklearn.datasets.fetch_openml", fetch_openml)
    assert figure("Cross-validated accuracy", run("wheat_seeds")) > 90


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "No such file"),
        ("", "delimiter"),
        ("1.5,1\n2.5,1\n", r"no values for \['type'\].* first line"),
        ("area;type\n1,5;1\n2,5;1\n", "row 1 has '1,5' for 'area'"),
        ("area,type\n1.5,1\n2.5,\n", "row 2 has 'nan' for 'type'"),
        ("area,type\n1.5,a\n2.5,a \n3.5,A\n", "row 3 has 'A' for 'type'"),
        ('area,type\n1.5,a\n2.5," a"\n3.5,A\n', "row 3 has 'A' for 'type'"),
        ("area,type,\n1.5,1,\n2.5 mm,1,\n", "row 2 has '2.5 mm' for 'area'"),
        ("area,type\n1.5,1\n,1\n", "row 2 has 'nan' for 'area'"),
    ],
)
def test_a_bad_file_is_explained(run, capsys, text, message):
    if text is not None:
        Path("bad.csv").write_text(text)
    with pytest.raises(SystemExit):
        run("wheat_seeds", "bad.csv")
    assert re.search(message, capsys.readouterr().err)


@pytest.mark.parametrize("separator", [";", "\t"])
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_NONNUMERIC])
def test_semicolons_and_tabs_are_read_like_commas(separator, quoting, tmp_path):
    read_table = runpy.run_path(str(EXAMPLES / "_tables.py"))["read_table"]
    table = load_wine(as_frame=True).frame.rename(columns={"target": "type", "ash": "ash content"})
    table.to_csv(tmp_path / "commas.csv", index=False)
    table.to_csv(tmp_path / "other.csv", index=False, sep=separator, quoting=quoting)
    X, y = read_table(tmp_path / "other.csv", "type", None)
    expected_X, expected_y = read_table(tmp_path / "commas.csv", "type", None)
    assert X.shape == (178, 13)
    pd.testing.assert_frame_equal(X, expected_X)
    pd.testing.assert_series_equal(y, expected_y)


def test_bootstrap_intervals(run):
    output = run("bootstrap_intervals", has_plot=False)
    rows = [list(map(float, re.findall(r"\d+\.\d+", line))) for line in output.splitlines()[1:]]
    assert len(rows) == 5 and all(1 < low < estimate < high for estimate, low, high in rows)


def test_permutation_test(run):
    assert figure("p-value", run("permutation_test", has_plot=False)) < 0.1


def test_layer_probes(run, import_or_skip):
    transformers = import_or_skip("transformers")
    import_or_skip("transformers.models.gpt2.modeling_gpt2")  # its dependencies warn on import
    try:
        transformers.AutoConfig.from_pretrained("distilbert/distilgpt2")
    except OSError as error:
        pytest.skip(f"distilgpt2 cannot be downloaded: {error}")
    output = run("layer_probes", "--training-tokens", 256)
    assert figure("Probes", output) == 7 * 12 * 4
    expected_accuracy = figure("Mean test accuracy of scikit-learn", output)
    assert figure("Mean test accuracy", output) == pytest.approx(expected_accuracy, abs=0.5)
    assert figure("Largest excess of our objective", output) < 0.001
    # The embedding encodes the current token, and only attention can add the previous one.
    embedding_accuracy = figure("Previous token, by layer", output)
    assert figure("Current token, by layer", output) > embedding_accuracy + 10


def test_stability_selection(run):
    output = run("stability_selection", has_plot=False)
    assert figure("Kept by one fit", output) > 5 and "halves: [0, 1, 2, 3, 4]" in output


def test_flipped_labels(run):
    output = run("flipped_labels", has_plot=False)
    assert figure("Flipped labels among the 20 largest losses of 569", output) >= 15
