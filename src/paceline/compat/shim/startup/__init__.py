"""With this folder on PYTHONPATH, Python runs its `sitecustomize` as each process starts."""

EXACT = "PACELINE_ACCELERATE_EXACT"
