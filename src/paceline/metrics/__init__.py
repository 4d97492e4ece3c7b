"""Combine measurements over a process, a machine or the whole job."""

from paceline.group.metric_states import Resumable
from paceline.metrics.accumulators import Max, Mean, Min, Sum
from paceline.metrics.computing import compute

__all__ = ["Max", "Mean", "Min", "Resumable", "Sum", "compute"]
