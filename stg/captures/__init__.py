"""Real captures: a reader for each format, and the graph of causes that their events imply."""
