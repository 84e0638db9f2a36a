"""The linear algebra that the fast path and the mixed model share."""
