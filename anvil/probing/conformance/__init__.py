"""Tools for pack authors: a skeleton pack and the conformance suite."""
