"""Carries many processes over one byte stream, for Docker and the clouds."""
