"""How good an estimator is: its exact moments, a test of its bias, and the audit."""
