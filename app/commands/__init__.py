"""The commands: flags -> tasks -> the method -> the run folder -> tables."""
