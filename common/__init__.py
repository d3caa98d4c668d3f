"""What the training scripts share.

A name or a module with a leading underscore is internal to this package, and may change.
"""
