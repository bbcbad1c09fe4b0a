"""What a decode worker decides."""
