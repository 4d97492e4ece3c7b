"""Find the other ranks, whichever launcher started them, and connect to them."""
