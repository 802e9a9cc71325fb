"""The requests that are open, in a form that belongs to no API."""
