"""Tensor parallelism: the processes of `grid.tensor` each hold a part of the planned layers."""
