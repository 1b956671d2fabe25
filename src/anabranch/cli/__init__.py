"""The `anabranch` command. It parses and prints; a command imports torch only once its flags are checked."""
