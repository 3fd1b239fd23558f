"""After training: evaluate an adapter, talk to it, serve it and export it."""
