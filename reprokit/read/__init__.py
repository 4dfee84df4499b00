"""Parse printed graphs and generated repros into cases. They are untrusted, so they are never run."""
