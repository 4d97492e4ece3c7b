"""Accelerate's functions for building and placing large models."""
