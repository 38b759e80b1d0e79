"""Accuracy, F1 and the area under the ROC curve."""

import numpy as np
from numpy.typing import NDArray


def score(truth: NDArray[np.integer], probabilities: NDArray[np.floating]) -> dict[str, float | None]:
    """F1 and AUC are means over the classes, each against the rest. With one true class there is no AUC."""
    guess = probabilities.argmax(axis=1)
    f1 = [2 * ((guess == c) & (truth == c)).sum() / ((guess == c).sum() + (truth == c).sum()) for c in {*truth, *guess}]
    auc = [_auc(probabilities[truth == c, c], probabilities[truth != c, c]) for c in set(truth) if (truth != c).any()]
    return {
        "subjects": len(truth),
        "accuracy": float((guess == truth).mean()),
        "f1": float(np.mean(f1)),
        "auc": float(np.mean(auc)) if auc else None,
    }


def _auc(positive: NDArray[np.floating], negative: NDArray[np.floating]) -> float:
    """The chance that a positive outranks a negative, where a tie counts half."""
    ordered = np.sort(negative)
    outranked = np.searchsorted(ordered, positive, "left") + np.searchsorted(ordered, positive, "right")
    return float(outranked.mean() / (2 * len(ordered)))
