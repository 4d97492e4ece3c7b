"""Prepared loaders, which shard and pad batches by Accelerate's rules."""
