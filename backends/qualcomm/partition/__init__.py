"""Which nodes go to HTP, and in which delegate."""
