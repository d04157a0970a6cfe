"""What has changed between two cost reports, and why. Both are read from their JSON, so they are treated alike."""
