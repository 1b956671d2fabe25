"""Recipes: reading and checking them, and running their stages in a folder that can be resumed."""
