"""Having a language model write instructions for a task."""
