"""Combine measurements over a process, a machine or the whole job."""

from paceline.metrics.accumulators import Max, Mean, Min, Sum
from paceline.metrics.computing import compute
from paceline.tensors.metric_states import Resumable

__all__ = ["Max", "Mean", "Min", "Resumable", "Sum", "compute"]
