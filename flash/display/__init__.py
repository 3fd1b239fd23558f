"""What both the commands and the Python API print."""
