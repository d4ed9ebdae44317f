"""Generates a model's answers to prompts."""
