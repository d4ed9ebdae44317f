"""Turns a manifest's rows into tokens and loss masks."""
