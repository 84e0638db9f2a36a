"""From a user's table to standardised rows, and back."""
