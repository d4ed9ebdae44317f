"""The parts of a model that see: the vision tower, its cached features, and images in a packed batch."""
