import jax
import numpy as np
import pandas as pd
import pytest
from sklearn import metrics as peer

import jaxreg
from jaxreg import metrics

RNG = np.random.default_rng(0)
W, AMOUNT, GUESS = RNG.integers(0, 4, 50), RNG.gamma(2, size=50), RNG.gamma(2, size=(3, 50))
CHANCE = RNG.uniform(0.06, 0.94, (3, 50)).round(1)
EVENT = 1.0 * (RNG.uniform(size=50) < CHANCE[0])


def tweedie(power):
    return lambda y, mean, sample_weight: peer.d2_tweedie_score(y, mean, sample_weight=sample_weight, power=power)


CASES = {
    "mse": (metrics.mse, peer.mean_squared_error, AMOUNT, GUESS),
    "rmse": (metrics.rmse, peer.root_mean_squared_error, AMOUNT, GUESS),
    "mae": (metrics.mae, peer.mean_absolute_error, AMOUNT, GUESS),
    "r2": (metrics.r2, peer.r2_score, AMOUNT, GUESS),
    "gaussian": (metrics.deviance_explained, peer.r2_score, AMOUNT, GUESS),
    "gamma": (lambda *a, **k: metrics.deviance_explained(*a, jaxreg.Gamma(), **k), tweedie(2), AMOUNT, GUESS),
    "poisson": (lambda *a, **k: metrics.deviance_explained(*a, jaxreg.Poisson(), **k), tweedie(1), EVENT, GUESS),
    "log_loss": (metrics.log_loss, peer.log_loss, EVENT, CHANCE),
    "roc_auc": (metrics.roc_auc, peer.roc_auc_score, EVENT, CHANCE),
    "precision": (
        lambda *a, **k: metrics.precision_recall(*a, **k)[0],
        lambda y, chance, **k: peer.precision_score(y, chance > 0.5, **k),
        EVENT,
        CHANCE,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_weighted_batched_and_traced(name):
    ours, theirs, y, predictions = CASES[name]
    expected = [theirs(y, own, sample_weight=W) for own in predictions]
    y, predictions = np.where(W, y, np.nan), np.where(W, predictions, np.nan)
    np.testing.assert_allclose(ours(y, predictions, weights=W), expected, rtol=1e-12)
    assert ours(pd.Series(y), predictions[0, :, None], weights=list(W)) == pytest.approx(expected[0], rel=1e-12)
    traced = jax.jit(jax.vmap(lambda y, own, w: ours(y, own, weights=w), (None, 0, None)))(y, predictions, W)
    np.testing.assert_allclose(traced, expected, rtol=2e-5)
    assert traced.dtype == np.float32
    assert np.isnan(ours(y, predictions[0]))
    with pytest.raises(ValueError, match="same rows"):
        ours(y, predictions[0, 1:])


def test_the_worked_example():
    y, predicted = [200, 250, 300, 280, 320], [190, 270, 295, 250, 330]
    assert [each(y, predicted) for each in (metrics.mse, metrics.mae, metrics.r2)] == pytest.approx([305, 15, 0.826705])
    assert metrics.adjusted_r2(y, predicted, 2) == pytest.approx(1 - (1 - 0.8267045) * 2)
    assert np.isnan([metrics.r2([0.1] * 3, [1, 2, 3]), metrics.adjusted_r2(y, predicted, 4)]).all()


def test_labels_classes_and_curves():
    words = np.where(EVENT, "yes", "no")
    assert metrics.roc_auc(words, CHANCE[0]) == metrics.roc_auc(2 * EVENT - 1, CHANCE[0])
    precision, recall, thresholds = peer.precision_recall_curve(EVENT, CHANCE[0])
    curves = metrics.precision_recall(words, CHANCE[0], threshold=thresholds - 0.01)
    np.testing.assert_allclose(curves, [precision[:-1], recall[:-1]])

    labels, chances = RNG.choice(list("abc"), 50), RNG.dirichlet([1, 1, 1], 50)
    assert metrics.log_loss(labels, chances, weights=W) == pytest.approx(
        peer.log_loss(labels, chances, sample_weight=W)
    )
    explained = metrics.deviance_explained(labels, chances, jaxreg.Multinomial())
    assert explained == pytest.approx(peer.d2_log_loss_score(labels, chances))
    assert metrics.log_loss([0, 1], [0, 1]) == 0
    with pytest.raises(ValueError, match="probabilities"):
        metrics.log_loss(EVENT, GUESS[0])
    with pytest.raises(ValueError, match="two labels"):
        metrics.roc_auc(np.arange(50) % 3, CHANCE[0])
