"""Estimators of cost weights from demonstrations. `selection.select_estimator` chooses among them."""
