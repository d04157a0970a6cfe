"""ircli's own two forms, text and YAML. Both are read into a draft, and assembled from it."""
