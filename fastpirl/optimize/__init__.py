"""Newton's method and batched Cholesky factorisation, for the estimators."""
