"""File formats in, arrays out."""
