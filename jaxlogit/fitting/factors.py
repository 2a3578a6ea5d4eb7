"""Inverting a Gram matrix on the host."""

import numpy as np


def inverse_factor(gram: np.ndarray) -> tuple[np.ndarray, float]:
    """W with W Wᵀ = gram⁻¹, and the least pivot on a unit diagonal: 0 if it is not positive definite."""
    if not len(gram):
        return gram, 1.0
    scale = (np.diagonal(gram) + 1e-300) ** -0.5
    try:
        upper = np.linalg.cholesky(scale[:, None] * gram * scale).T
    except np.linalg.LinAlgError:
        return np.full_like(gram, np.nan), 0.0
    least = float(np.diagonal(upper).min() ** 2)
    _invert_in_place(upper)
    return scale[:, None] * upper, least


def _invert_in_place(upper: np.ndarray) -> None:
    """By halves. SciPy has a routine, but its BLAS threads and NumPy's fight for the cores, which takes far longer."""
    if (half := len(upper) // 2) < 32:
        upper[:] = np.linalg.inv(upper)
        return
    _invert_in_place(first := upper[:half, :half])
    _invert_in_place(second := upper[half:, half:])
    upper[:half, half:] = -(first @ upper[:half, half:] @ second)
