"""CSV tables and model files."""
