"""From recorded calls and printed graphs to findings, in the supervisor."""
