"""What a user writes, and calling it."""
