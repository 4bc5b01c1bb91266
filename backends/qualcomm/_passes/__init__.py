"""Graph passes for HTP."""
