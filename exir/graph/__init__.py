"""The core: views of nodes, what each op is, and the means to build and copy graphs."""
