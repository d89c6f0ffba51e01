"""Estimators that learn as they go: a baseline, or a critic."""
