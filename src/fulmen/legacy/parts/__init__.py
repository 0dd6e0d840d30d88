"""What Lightning 1.9 builds its loops from, for programs that build their own. Our loops use none of it."""
