"""Finds the patches, decides which of them apply, and wraps the libraries' functions."""
