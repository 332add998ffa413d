"""Helpers that the patches share. None of them imports an engine."""
