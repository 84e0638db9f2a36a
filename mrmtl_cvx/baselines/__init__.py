"""The methods that the paper compares with, and its reduction of the W-step to one task."""
