"""Parsers for the notations in pack inputs, such as CSS colours, SQL types and tracker statuses."""
