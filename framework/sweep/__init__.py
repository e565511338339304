"""Which jobs a sweep has, and which of them runs next."""
