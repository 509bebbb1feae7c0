"""Many runs at once: comparisons, sweeps and baselines."""
