"""Code that runs inside workers and needs torch. The supervisor never imports it."""
