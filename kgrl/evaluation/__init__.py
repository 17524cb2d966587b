"""Filtered-ranking evaluation: metrics, breakdowns and calibration error."""
