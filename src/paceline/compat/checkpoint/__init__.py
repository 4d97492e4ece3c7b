"""Accelerate's state folders and weight files."""
