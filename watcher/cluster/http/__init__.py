"""HTTP to an API server, over sockets that we own."""
