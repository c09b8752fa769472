"""What is particular to each kind of data: its model, its scores and its checks."""
