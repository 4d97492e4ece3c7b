"""What is done to a module, on any number of ranks."""
