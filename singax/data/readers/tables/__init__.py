"""Readers of tables: one module for each format, and what they share."""
