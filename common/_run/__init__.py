"""The private parts of launching and running."""
