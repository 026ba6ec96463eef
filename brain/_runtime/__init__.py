"""The current run: its tree, budget, events and record of finished work."""
