"""Logged values: keeping them, combining them over ranks, and handing them to callbacks and loggers."""
