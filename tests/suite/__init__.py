"""Tests of every back end, through the C API."""
