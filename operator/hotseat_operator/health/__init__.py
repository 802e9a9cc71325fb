"""What the machine says of its devices."""
