"""From conversations and texts to tokens and targets."""
