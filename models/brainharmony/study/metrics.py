"""Accuracy, F1 and the area under the ROC curve; for a quantity, the mean absolute error and the correlation."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Scores = dict[str, Any]


def score(truth: NDArray[np.integer], probabilities: NDArray[np.floating]) -> Scores:
    """The accuracy, F1 and AUC of predicted classes.

    F1 is the authors': that of class 1 where there are two classes, and otherwise the mean weighted by class size.
    AUC is the mean over the classes, each against the rest. With one true class there is none.
    """
    guess = probabilities.argmax(axis=1)
    if probabilities.shape[1] == 2:
        f1 = _f1(truth == 1, guess == 1)
    else:
        f1 = sum(_f1(truth == c, guess == c) * float((truth == c).mean()) for c in set(truth))
    auc = [_auc(probabilities[truth == c, c], probabilities[truth != c, c]) for c in set(truth) if (truth != c).any()]
    return {
        "subjects": len(truth),
        "accuracy": float((guess == truth).mean()),
        "f1": f1,
        "auc": float(np.mean(auc)) if auc else None,
    }


def score_quantities(truth: NDArray[np.floating], guess: NDArray[np.floating]) -> Scores:
    """The correlation is Pearson's. Where either side is constant there is none."""
    varies = np.ptp(truth) > 0 and np.ptp(guess) > 0
    return {
        "subjects": len(truth),
        "mae": float(np.abs(guess - truth).mean()),
        "correlation": float(np.corrcoef(truth, guess)[0, 1]) if varies else None,
    }


def _f1(is_true: NDArray[np.bool_], is_guessed: NDArray[np.bool_]) -> float:
    hits = int((is_true & is_guessed).sum())
    return 2 * hits / max(int(is_true.sum() + is_guessed.sum()), 1)


def _auc(positive: NDArray[np.floating], negative: NDArray[np.floating]) -> float:
    """The chance that a positive outranks a negative, where a tie counts half."""
    ordered = np.sort(negative)
    outranked = np.searchsorted(ordered, positive, "left") + np.searchsorted(ordered, positive, "right")
    return float(outranked.mean() / (2 * len(ordered)))
