"""Turn a hang into an error that says where each rank is."""
