"""Readers that convert third-party files to a pack's payload.

The reader of the format `task-graph` is the module `task_graph`, imported on first use. A reader defines:

- `ACCEPTED_INPUTS`: a description of the accepted inputs, for error messages.
- `read_payload(source)`: returns the payload, or None if it does not recognize the source.
- `combine_payloads(payloads, source)`, optionally: replaces the default merge of several inputs.
"""
