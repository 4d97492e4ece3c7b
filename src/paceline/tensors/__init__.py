"""Tensors on a device: nested batches, random state, and the markers of shards."""
