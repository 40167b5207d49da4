"""Communication between the workers of a job."""
