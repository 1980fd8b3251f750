"""Reading, moving and attending to entries in a paged cache."""
