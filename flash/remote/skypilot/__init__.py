"""A rented GPU, through SkyPilot's managed jobs."""
