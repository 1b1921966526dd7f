"""Charts. Each has a title that states its finding, labelled axes, and colours from `theme`."""
