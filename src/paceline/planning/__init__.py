"""`paceline plan`: a script's memory and traffic on many processes, found with a few.

One process runs for each stage of a pipeline, and so mostly one. Its peers are imagined, and its
large tensors have shapes but no values.
"""
