"""List and watch for one kind."""
