"""What any part may use, and what knows nothing of programs: errors, limits, progress, files and plug-ins."""
