"""The commands that say why a model is wrong: `report`, `audit` and `blame`."""
