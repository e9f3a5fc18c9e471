"""Trains with a step graph."""
