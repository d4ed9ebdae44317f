"""Episodes of several turns: tools, environments, and the tokens that bring their replies to the model."""
