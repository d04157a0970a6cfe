"""Reading and rebuilding programs: uses, the rewriter, inlining, and applying gradient rules."""
