"""Data sets: cases, file formats, public benchmarks, and imported findings and labels."""
