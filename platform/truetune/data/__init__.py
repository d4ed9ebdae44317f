"""From a pinned manifest to the packs of each step."""
