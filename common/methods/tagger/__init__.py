"""All that serves only train_tagger.py."""
