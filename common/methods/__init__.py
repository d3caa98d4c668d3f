"""One folder for each script, with all that serves only that script."""
