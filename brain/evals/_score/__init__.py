"""Scoring patterns on cases, and comparing them."""
