"""Records and pure functions: no I/O, clock, randomness or model."""
