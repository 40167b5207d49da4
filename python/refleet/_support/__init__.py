"""Small utilities, which import none of the other subpackages."""
