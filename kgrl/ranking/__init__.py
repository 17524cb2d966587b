"""Candidate generation by the base models, their features, the reranker and the calibrator."""
