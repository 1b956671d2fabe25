"""Studies: several recipes and seeds in one file, run together and compared."""
