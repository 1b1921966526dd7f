"""Notebooks as reports: papermill runs each one, and it becomes a self-contained page and a JSON file."""

from anvil.lab.reports.runner import Report, report, run_reports

__all__ = ["Report", "report", "run_reports"]
