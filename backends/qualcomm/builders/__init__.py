"""Builders that turn edge ops into QNN ops."""
