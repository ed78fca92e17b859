"""What ASTRA-sim needs of a trace, and the settings that go with it. Nothing here knows the model."""
