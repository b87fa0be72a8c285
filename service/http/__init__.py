"""The HTTP application: its routes, middleware and request handling."""
