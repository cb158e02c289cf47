"""Looking into a build: `explain`, `verify`, `profile`, the HTML page and the list of passes."""
