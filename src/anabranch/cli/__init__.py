"""The `anabranch` command. It parses and prints; each command imports what it needs only when it runs."""
