"""Write measurements down: in files, on the terminal or in an experiment tracker."""

from paceline.tracking.jsonl import JSONL
from paceline.tracking.mlflow import MLflow
from paceline.tracking.names import run_name
from paceline.tracking.progress import Progress
from paceline.tracking.summaries import Histogram, Table
from paceline.tracking.tensorboard import TensorBoard
from paceline.tracking.tracker import Sink, Tracker
from paceline.tracking.values import Image
from paceline.tracking.wandb import WandB

__all__ = [
    "JSONL",
    "Histogram",
    "Image",
    "MLflow",
    "Progress",
    "Sink",
    "Table",
    "TensorBoard",
    "Tracker",
    "WandB",
    "run_name",
]
