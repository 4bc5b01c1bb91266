"""The means to rewrite one op: rules, their samples and their driver."""
