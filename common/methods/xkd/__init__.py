"""All that serves only train_xkd.py."""
