"""Tells a model's weights from its constants, and picks those to train."""
