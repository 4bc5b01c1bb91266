"""What a graph costs on HTP: the compiler's own estimate, and a model that was fitted to it."""
