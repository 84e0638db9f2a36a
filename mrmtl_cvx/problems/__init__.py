"""The catalogue of oracle cases."""
