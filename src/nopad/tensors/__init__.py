"""Array types and argument checks, for NumPy and torch alike. Nothing here compiles."""
