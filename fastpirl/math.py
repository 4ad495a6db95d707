"""Functions for users' dynamics and features that keep the samples in vector registers.

They are accurate to a few units in the last place. In plain Python they call NumPy. Inside
your functions, the same names from `math` and NumPy are compiled in this way too.
"""

import numpy as np
from numpy.typing import ArrayLike

from .backend.scalar_functions import register_vectorized
from .core.arrays import Array

__all__ = ["atan2", "cos", "exp", "log", "sin", "sqrt", "tan", "tanh"]


@register_vectorized
def sin(x: ArrayLike) -> Array | float:
    """The sine, in a form that vectorises in compiled dynamics and features.

    Parameters
    ----------
    x : float
        In radians. Plain Python also takes an array.

    Returns
    -------
    float
        In compiled code, NaN for abs(x) ≥ 1e15.

    Examples
    --------
    >>> import fastpirl as fp
    >>> print(round(fp.math.sin(1.0), 6))
    0.841471
    """
    return np.sin(x)


@register_vectorized
def cos(x: ArrayLike) -> Array | float:
    """The cosine, in a form that vectorises in compiled dynamics and features.

    Parameters
    ----------
    x : float
        In radians. Plain Python also takes an array.

    Returns
    -------
    float
        In compiled code, NaN for abs(x) ≥ 1e15.

    Examples
    --------
    >>> import fastpirl as fp
    >>> print(round(fp.math.cos(1.0), 6))
    0.540302
    """
    return np.cos(x)


@register_vectorized
def exp(x: ArrayLike) -> Array | float:
    """The exponential, in a form that vectorises in compiled dynamics and features.

    Parameters
    ----------
    x : float
        Plain Python also takes an array.

    Returns
    -------
    float

    Examples
    --------
    >>> import fastpirl as fp
    >>> print(round(fp.math.exp(1.0), 6))
    2.718282
    """
    return np.exp(x)


@register_vectorized
def log(x: ArrayLike) -> Array | float:
    """The natural logarithm, in a form that vectorises in compiled dynamics and features.

    Parameters
    ----------
    x : float
        Plain Python also takes an array.

    Returns
    -------
    float
        −∞ at zero, and NaN below it.

    Examples
    --------
    >>> import fastpirl as fp
    >>> print(round(fp.math.log(2.0), 6))
    0.693147
    """
    return np.log(x)


@register_vectorized
def tan(x: ArrayLike) -> Array | float:
    """The tangent, in a form that vectorises in compiled dynamics and features.

    Parameters
    ----------
    x : float
        Plain Python also takes an array.

    Returns
    -------
    float

    Examples
    --------
    >>> import fastpirl as fp
    >>> print(round(fp.math.tan(1.0), 6))
    1.557408
    """
    return np.tan(x)


@register_vectorized
def tanh(x: ArrayLike) -> Array | float:
    """The hyperbolic tangent, in a form that vectorises in compiled dynamics and features.

    Parameters
    ----------
    x : float
        Plain Python also takes an array.

    Returns
    -------
    float

    Examples
    --------
    >>> import fastpirl as fp
    >>> print(round(fp.math.tanh(1.0), 6))
    0.761594
    """
    return np.tanh(x)


@register_vectorized
def sqrt(x: ArrayLike) -> Array | float:
    """The square root, in a form that vectorises in compiled dynamics and features.

    Parameters
    ----------
    x : float
        Plain Python also takes an array.

    Returns
    -------
    float

    Examples
    --------
    >>> import fastpirl as fp
    >>> print(round(fp.math.sqrt(2.0), 6))
    1.414214
    """
    return np.sqrt(x)


@register_vectorized
def atan2(y: ArrayLike, x: ArrayLike) -> Array | float:
    """The angle of the point (x, y), in a form that vectorises in compiled dynamics and features.

    Parameters
    ----------
    y, x : float
        Plain Python also takes arrays.

    Returns
    -------
    float
        From −π to π. In compiled code, NaN if both are infinite.

    Examples
    --------
    >>> import fastpirl as fp
    >>> print(round(fp.math.atan2(1.0, -1.0), 6))
    2.356194
    """
    return np.atan2(y, x)
