"""The normal distribution's quantiles, which turn uniform numbers into normal ones.

With x = 2u - 1, the quantile of u over x is a smooth function of v, the 16th root of 1 - x², also
in the tails. So a short polynomial in v gives it, without the logarithm that makes `erfinv` slow.
"""

from statistics import NormalDist

import numpy as np
from keras import ops
from numpy.polynomial import Chebyshev, Polynomial

from workbench.backend.trees import Tensor


def _over_x(v: np.ndarray) -> np.ndarray:
    x = np.sqrt(1 - v**16)
    return np.vectorize(NormalDist().inv_cdf)((x + 1) / 2) / x


_REACH = 2 ** (-22 / 16), 1  # Of v, since u is at least 2⁻²⁴ from 0 and from 1.
_FIT = Chebyshev.interpolate(_over_x, 10, _REACH).convert(_REACH, Polynomial)


def normal_quantiles(u: Tensor) -> Tensor:
    """Of numbers from `keys.uniform`, each within two millionths of its size."""
    x = 2 * u - 1
    v = ops.sqrt(ops.sqrt(ops.sqrt(ops.sqrt((1 - x) * (1 + x)))))
    offset, scale = map(float, _FIT.mapparms())
    t, ratio = offset + scale * v, 0.0
    for coefficient in _FIT.coef[::-1].tolist():
        ratio = ratio * t + coefficient
    return x * ratio
