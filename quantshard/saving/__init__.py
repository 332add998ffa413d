"""Gathers what a save reads, under any engine, and has the right ranks write it."""
