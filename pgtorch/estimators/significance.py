"""Whether a sample's mean is above 0, judged so that rare events raise no false alarm."""

import math

import numpy as np
from scipy.optimize import brentq
from scipy.special import ndtr

from pgtorch._runtime.compiled import Array


def p_value_above_zero(samples: Array, unseen: float) -> float:
    """A one-sided test by empirical likelihood, which allows for one more sample at `unseen` < 0.

    A t-test takes the samples' own spread for the truth. If rewards are rare and few happened to be met, that
    spread is far too small. Here the null hypothesis may put its missing weight on a value that was never drawn.
    """
    values = np.append(samples, unseen)
    if values.sum() <= 0:
        return 0.5
    values = values / -values.min()
    slope = brentq(lambda slope: (values / (1 + slope * values)).sum(), 0, 1 - 0.5 / len(values))
    return float(ndtr(-math.sqrt(2 * max(np.log1p(slope * values).sum(), 0))))
