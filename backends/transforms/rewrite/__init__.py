"""The means to rewrite one op: its view, the builder, rules and their driver."""
