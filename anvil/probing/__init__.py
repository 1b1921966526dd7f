"""The M1/M2/M3 probe, the comparison of anchor tiers, and pack conformance. See docs/probe.md."""
