"""From a plan to Hydra overrides and a verl child process."""
