"""What lies above the method: tasks' files, the run folder, reports and the commands."""
