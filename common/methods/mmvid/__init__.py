"""All that serves only train_mmvid.py."""
