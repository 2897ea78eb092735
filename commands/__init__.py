"""What the commands put around the method: flags -> tasks -> the method -> the run folder -> tables."""
