"""What lies below the method, and knows nothing of it: errors, files, downloads and devices."""
