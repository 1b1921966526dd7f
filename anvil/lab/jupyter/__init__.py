"""Jupyter integration: the kernel, notebook parameters, and the user's copies of the notebooks."""
