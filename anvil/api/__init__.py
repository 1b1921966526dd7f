"""The public functions for one review. They run the pipeline and wrap its records for display."""
