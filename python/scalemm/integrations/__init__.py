"""A module for each engine, on scalemm's public names alone. Importing this package imports no engine."""
