"""Expert parallelism: the processes of `grid.expert` each hold some of every mixture's experts."""
