"""What a program needs but the method does not: downloads, file formats, the run folder, start-up."""
