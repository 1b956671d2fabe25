"""Fast kernels. Each has a plain twin, is checked against it on first use, and gives way to it with a warning."""
