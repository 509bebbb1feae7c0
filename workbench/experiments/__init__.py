"""Whole runs: training, what a run keeps, and ways to compare runs."""
