"""Presentation: the charts, widgets and pages that notebooks import, and the report runner."""
