"""Tests of scalemm.nn."""
