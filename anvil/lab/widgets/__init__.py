"""Widgets for JupyterLab. They contain no logic, and each has a static equivalent for reports."""
