"""Typed settings, checked before anything starts."""
