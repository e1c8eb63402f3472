"""Timings of gpufsa beside its peers. Run `python -m benchmarks --help`."""
