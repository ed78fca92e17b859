"""Models as symbolic tensor graphs. Nothing here knows the hardware or the plan."""
