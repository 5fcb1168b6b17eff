"""NumPy kernels, a module per family. Importing a module adds its kernels to the table."""
