"""Readers for the forms in which people already keep their data."""
