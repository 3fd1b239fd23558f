"""What each algorithm trains on, and its loss."""
