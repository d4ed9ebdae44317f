"""A model that stays loaded: OpenAI's API for `truetune serve`, and the chat of `truetune generate`."""
