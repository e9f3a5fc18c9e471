"""Passes that trade computation for memory."""
