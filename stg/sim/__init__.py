"""The event engine. Nothing here knows the model."""
