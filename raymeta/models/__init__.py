"""Encoders and the models on top of them. Needs only torch and transformers."""
