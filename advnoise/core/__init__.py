"""What every attack stands on: the classifier, the threat, the goal and the search."""
