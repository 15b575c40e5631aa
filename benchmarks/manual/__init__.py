"""Builds the tables and pictures of the manual."""
