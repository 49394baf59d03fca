"""What the training scripts act on. README.md, beside this file, gives the reading order."""


class UserError(Exception):
    """Something that the user can put right. The message names the cause and the remedy."""
