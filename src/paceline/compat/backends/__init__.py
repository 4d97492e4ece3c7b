"""Prepared models, under DDP, FSDP or DeepSpeed."""
