"""Finds the layers that an exporter has spelt out."""
