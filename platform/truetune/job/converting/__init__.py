"""Turns a config of TRL, Axolotl or LLaMA-Factory into a job and its import commands."""
