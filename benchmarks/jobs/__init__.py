"""Small training jobs that compare `init_` with default and published initializations."""
