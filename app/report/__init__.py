"""From runs' results to tables and plots."""
