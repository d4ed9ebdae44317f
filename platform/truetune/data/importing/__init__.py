"""Imports users' files as manifests: a reader yields source rows, and a layout maps them to manifest rows."""
