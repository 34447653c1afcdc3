"""Linear layers with a norm before or after."""
