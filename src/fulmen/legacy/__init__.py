"""Lightning 1.9's API, on top of the same loops. A 2.x program never imports this package."""
