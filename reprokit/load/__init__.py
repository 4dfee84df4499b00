"""From a user's script or model file to cases."""
