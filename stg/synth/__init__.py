"""A job, lowered to a trace, with its memory and its step time."""
