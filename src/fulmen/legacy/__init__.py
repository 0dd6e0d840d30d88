"""Lightning 1.9's API, on top of the same loops. It is imported only when a program shows signs of that API."""
