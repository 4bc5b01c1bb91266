"""The rules of `DecomposeMissingOps`, by kind of op."""
