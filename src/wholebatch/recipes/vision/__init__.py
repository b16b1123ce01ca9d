"""What the commands on captions and images share."""
