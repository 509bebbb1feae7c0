"""Runs on disk: the format, checkpoints, and loading."""
