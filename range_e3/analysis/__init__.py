"""Questions to a trained model: attention, additivity and scans."""
