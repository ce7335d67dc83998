"""Questions to a trained model: attention, the force response, additivity and scans."""
