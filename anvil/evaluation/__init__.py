"""Experiments, scoring, comparison and calibration. docs/statistics.md describes the methods."""
