class UserError(Exception):
    """Something that the user can put right. Commands print it as one line."""
