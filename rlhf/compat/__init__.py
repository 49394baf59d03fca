"""What depends on a version: the records of older runs, and transformers' private APIs."""
