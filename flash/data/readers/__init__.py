"""One reader for each kind of file. Each yields rows as it goes."""
