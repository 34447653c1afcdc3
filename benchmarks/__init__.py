"""`python -m benchmarks` times flashnorm beside its peers."""
