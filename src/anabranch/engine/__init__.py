"""The local inference engine: requests go in, and each step writes one more token of every open branch."""
