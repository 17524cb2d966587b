"""Parsers for each input format, and the detection of columns and headers."""
