"""The tuning session and the sections of its report."""
