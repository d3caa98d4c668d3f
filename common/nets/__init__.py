"""Stock network parts, and the key layouts of published weights."""
