"""The entry points of the probe and the tier comparison, with what their notebooks display."""
