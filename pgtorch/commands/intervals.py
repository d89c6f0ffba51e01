"""The interval that commands show around a mean."""

from typing import Any

import numpy as np
from scipy.special import stdtrit

from pgtorch.model.scale import norm


def half_width(samples: Any) -> Any:
    """Half of Student's 95% interval for the mean over the first axis; 0 for a single sample."""
    n = len(samples)
    if n < 2:
        return np.zeros(np.shape(samples)[1:])
    return stdtrit(n - 1, 0.975) * norm(samples - np.mean(samples, 0), 0) / np.sqrt(n * (n - 1))
