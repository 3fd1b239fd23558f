"""This machine: its cards, driver, memory, processes and locks."""
