"""Arrays and calls that cross to other libraries."""
