"""Where checkpoints lie, and how one appears there whole or not at all."""
