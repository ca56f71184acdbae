"""The environments that come with russet."""
