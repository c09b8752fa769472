"""A user's data, checked and put in the forms that the methods read."""
