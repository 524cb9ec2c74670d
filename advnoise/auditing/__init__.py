"""An audit: from a model and its images to one page for people who were not there."""
