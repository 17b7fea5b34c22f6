"""A run folder as one HTML page. Imports no torch."""
