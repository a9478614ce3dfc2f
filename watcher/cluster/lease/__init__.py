"""Electing a leader, and sharing shards out, through Leases."""
