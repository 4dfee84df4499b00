"""Cases as Python source, and foreign text as inert comments and Markdown."""
