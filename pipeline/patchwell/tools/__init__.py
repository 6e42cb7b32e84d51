"""Helpers around a dataset that building and streaming do not need."""
