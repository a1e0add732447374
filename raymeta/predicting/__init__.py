"""Saved models and encoders, ready to adapt, predict, evaluate and export."""
