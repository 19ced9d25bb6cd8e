"""What the machine offers: files and locks, the terminal, devices and pictures."""
