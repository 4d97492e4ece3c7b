"""Pipeline parallelism: the processes of `grid.pipeline` each hold a run of the model's blocks.

Every stage runs the script's own loss function. It passes over the modules of earlier stages, and
leaves the function at the first module of a later one. torch's own pipelining is not used, since it
needs a model that is cut in pieces, a loss of `(output, target)`, and microbatches of one shape.
"""
