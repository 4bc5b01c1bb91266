"""Backend-neutral graph rewrites."""
