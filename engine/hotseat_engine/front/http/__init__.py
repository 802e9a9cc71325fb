"""The HTTP server, and what every route passes through: keys, limits and request ids."""
