"""All that serves only train_patch_contrast.py."""
