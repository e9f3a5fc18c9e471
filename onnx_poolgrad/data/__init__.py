"""Where batches come from, and what a graph requires of them."""
