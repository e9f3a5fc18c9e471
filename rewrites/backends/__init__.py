"""What each runtime needs of a graph."""
