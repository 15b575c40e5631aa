"""Times training steps, attacks and exported models against other libraries."""
