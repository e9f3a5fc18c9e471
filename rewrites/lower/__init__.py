"""Passes that put nodes into the forms that one engine can run."""
