"""Checking the user's data, and converting it to the forms that the methods use."""
