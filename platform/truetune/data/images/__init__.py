"""Images in conversations: their parts in a manifest, their pixels, and the model's processor."""
