"""HTTP to the API server, discovery and the Lease."""
