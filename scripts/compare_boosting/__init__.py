"""Compares the default net for tables with gradient boosting. Run scripts/compare-boosting."""
