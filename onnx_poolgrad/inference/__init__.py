"""Turns a net that trains into the model that serves."""
