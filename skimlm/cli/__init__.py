"""Running a command: its arguments, its --help, and one line for each mistake."""
