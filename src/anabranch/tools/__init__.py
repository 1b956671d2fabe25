"""Tools and environments, which a response calls while it is being written."""
