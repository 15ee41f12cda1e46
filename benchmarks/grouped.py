"""Times random intercepts against GPBoost, and the conditional logit against xlogit.

Needs: pip install gpboost xlogit. Both mixed models use Laplace's approximation.
"""

import gpboost
import numpy as np
import pandas as pd
from harness import command_line, duration, print_setting, print_table, speed_up, warm_seconds
from scipy.special import expit
from xlogit import MultinomialLogit

from skl_torch_logreg import TorchConditionalClassifier, TorchMixedEffectsClassifier


def simulate_features(row_count, feature_count):
    rng = np.random.default_rng(1)
    X = rng.standard_normal((row_count, feature_count))
    return X, X @ rng.standard_normal(feature_count) / np.sqrt(feature_count), rng


def create_mixed_fits(row_count, feature_count, *level_counts):
    X, logits, rng = simulate_features(row_count, feature_count)
    groups = rng.integers(level_counts, size=(row_count, len(level_counts)))
    for codes in groups.T:
        logits += 0.7 * rng.standard_normal(codes.max() + 1)[codes]
    y = rng.binomial(1, expit(logits - 0.5))
    table = pd.concat(
        (pd.DataFrame(groups).add_prefix("g"), pd.DataFrame(X).add_prefix("x")), axis=1
    )
    model = TorchMixedEffectsClassifier(list(range(len(level_counts))), quadrature_points=1)

    def fit_rival():
        rival = gpboost.GPModel(group_data=groups, likelihood="bernoulli_logit")
        rival.fit(y, np.insert(X, 0, 1, axis=1))
        return -rival.get_current_neg_log_likelihood()

    return lambda: model.fit(table, y).log_likelihood_, fit_rival


def create_choice_fits(row_count, feature_count, stratum_size):
    X, logits, rng = simulate_features(row_count, feature_count)
    strata, alternatives = np.divmod(np.arange(row_count), stratum_size)
    choices = (logits + rng.gumbel(size=row_count)).reshape(-1, stratum_size).argmax(1)
    y = (alternatives == choices[strata]).astype(int)
    features = pd.DataFrame(X).add_prefix("x")
    table = features.assign(stratum=strata)
    model = TorchConditionalClassifier("stratum")

    def fit_rival():
        rival = MultinomialLogit()
        rival.fit(X, y, list(features), alternatives, strata, verbose=0, skip_std_errs=True)
        return rival.loglikelihood

    return lambda: model.fit(table, y).log_likelihood_, fit_rival


ROWS = {
    "small_groups": ("3,000 x 4, 100 levels", create_mixed_fits, 3000, 4, 100),
    "groups": ("200,000 x 12, 20,000 levels", create_mixed_fits, 200_000, 12, 20_000),
    "crossed": ("50,000 x 8, 2,000 by 200 levels", create_mixed_fits, 50_000, 8, 2000, 200),
    "small_choices": ("1,000 choices among 4, 5 features", create_choice_fits, 4000, 5, 4),
    "choices": ("50,000 choices among 8, 15 features", create_choice_fits, 400_000, 15, 8),
}


def compare_fits(description, create_fits, *shape):
    (ours, value), (theirs, rival_value) = map(warm_seconds, create_fits(*shape))
    times = duration(ours), duration(theirs), speed_up(ours, theirs)
    return description, *times, f"{value - rival_value:+.3f}"


if __name__ == "__main__":
    names = command_line(__doc__, ROWS).parse_args().rows or ROWS
    print_setting()
    header = ["Data", "Ours", "Rival", "Speed-up", "Our log-likelihood minus the rival's"]
    print_table(header, (compare_fits(*ROWS[name]) for name in names))
