"""The commands under `truetune data`."""
