"""What a step graph's names and metadata mean."""
