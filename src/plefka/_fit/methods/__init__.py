"""The fitting methods, and the table that names them."""
