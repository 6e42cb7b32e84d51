"""Summaries and pictures, for the terminal, notebooks and the report."""
