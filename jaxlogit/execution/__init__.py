"""Running long jobs: compiled loops in turns, threads, and progress."""
