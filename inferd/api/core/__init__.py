"""What all dialects share: one chat request, its preparation, and one ordered stream of events."""
