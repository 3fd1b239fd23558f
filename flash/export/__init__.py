"""`flash export`: a folder that stands on its own, checked against the trained model."""
