"""The architecture `whitened`: a rule of matrix products alone, which a network steers."""
