"""Runs every kernel under compute-sanitizer: see __main__.py."""
