"""The BM25 index behind the search environment."""
