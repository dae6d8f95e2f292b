"""A suite's stages in order, through the store."""
