"""Credentials, discovery, HTTP to the API server, and the Lease."""
