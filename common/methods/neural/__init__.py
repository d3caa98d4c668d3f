"""All that serves only train_neural.py."""
