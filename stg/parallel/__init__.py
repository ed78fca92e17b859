"""How a model is cut over ranks. Nothing here knows the hardware."""
