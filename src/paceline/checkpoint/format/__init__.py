"""What a checkpoint holds, and how each part of it is encoded."""
